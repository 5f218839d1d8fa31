#pragma once

#include <ctime>

#include "apps/server/call.h"
#include "apps/server/http.h"

namespace hotrow::app {

struct Usage {
  size_t prompt_tokens = 0;
  size_t cached_tokens = 0;
  size_t answer_tokens = 0;
};

// Writes a job's pieces in the request's dialect.
class Responder {
 public:
  // `served` and `job` must outlive it.
  Responder(const ServedModel& served, const serving::Job& job, Style style);

  // The events for this piece, if the response is a stream.
  std::string add(const Piece& piece);
  // After the last piece: the last events of a stream, or else the whole body.
  std::string finish();

  Usage usage() const;

 private:
  // One answer so far. A stream keeps only its counts and its ending.
  struct Progress {
    Piece whole;
    bool begun = false;
    size_t calls = 0;
    size_t characters = 0;  // of the tokens whose log-probabilities have been written
  };

  Json chat_choice(const Piece& piece, Progress& progress) const;
  Json completion_choice(const Piece& piece, Progress& progress) const;
  Json choice(const Piece& piece);
  Json envelope(Json choices, bool with_usage) const;
  Json powerinfer_result(const Piece& piece) const;

  const ServedModel& served_;
  const serving::Job& job_;
  Style style_;
  std::string id_;
  std::time_t created_;
  std::vector<Progress> answers_;
};

std::string error_body(const http::Refusal& refusal);
std::string model_body(const std::string& name, std::time_t created);
std::string model_list_body(const std::string& name, std::time_t created);
// One server-sent event. `json` is a single line.
std::string event(std::string_view json);

}  // namespace hotrow::app
