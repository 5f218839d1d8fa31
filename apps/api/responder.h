#pragma once

#include <ctime>

#include "apps/api/call.h"

namespace hotrow::app {

struct Usage {
  size_t prompt_tokens = 0;
  size_t cached_tokens = 0;
  size_t answer_tokens = 0;
  size_t reasoning_tokens = 0;  // of those
};

// Writes a job's pieces in the request's dialect. What it returns before finish() are a stream's events.
class Responder {
 public:
  // `served` and `job` must outlive it.
  Responder(const ServedModel& served, const serving::Job& job, bool stream)
      : served_(served), job_(job), stream_(stream), endings_(job.answers()) {}
  virtual ~Responder() = default;

  virtual std::string begin() { return ""; }
  std::string add(const Piece& piece);
  // After a long silence, which some clients would take for a failure.
  virtual std::string keep_alive() { return ""; }
  // In place of finish(), once a stream has begun.
  virtual std::string fail(const http::Refusal& refusal);
  // After the last piece: the last events of a stream, or else the whole body.
  virtual std::string finish() = 0;

  Usage usage() const;

 protected:
  virtual std::string write(const Piece& piece) = 0;
  const Ending& ending(size_t answer = 0) const { return endings_[answer]; }

  const ServedModel& served_;
  const serving::Job& job_;
  const bool stream_;
  const std::time_t created_ = std::time(nullptr);

 private:
  std::vector<Ending> endings_;  // [answers]
};

// What Call::responder holds, for a responder that takes `more` after the usual three.
template <class Kind, class... More>
auto respond_with(const ServedModel& served, bool stream, const More&... more) {
  return [&served, stream, more...](const serving::Job& job) -> std::unique_ptr<Responder> {
    return std::make_unique<Kind>(served, job, stream, more...);
  };
}

inline bool is_cut_short(const Ending& ending) {
  return ending.reason == StopReason::token_limit || ending.reason == StopReason::context_full;
}

std::string random_id(std::string_view prefix);
std::string openai_error_body(const http::Refusal& refusal);
// One server-sent event. `json` is a single line.
std::string event(std::string_view json);
// The ending has an event of its own: some clients read no text from the one that has it.
std::string events_for(Piece piece, FunctionRef<Json(const Piece&)> describe);
// One that is named by its type.
std::string named_event(std::string_view type, Json fields);

}  // namespace hotrow::app
