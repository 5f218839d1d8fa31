#pragma once

#include "apps/api/responder.h"

namespace hotrow::app {

struct ChoiceStyle {
  bool is_chat = false;
  bool stream_usage = false;
  bool echo = false;
  std::vector<std::string> prompts;  // of a completion: each as text
};

// For /v1/chat/completions and /v1/completions.
class ChoiceResponder final : public Responder {
 public:
  ChoiceResponder(const ServedModel& served, const serving::Job& job, bool stream, ChoiceStyle style);
  std::string finish() override;

 private:
  // One answer so far. A stream keeps only its counts.
  struct Progress {
    Piece whole;
    bool begun = false;
    bool has_called = false;
    size_t calls_begun = 0;
    size_t characters = 0;  // of the tokens whose log-probabilities have been written
  };

  std::string write(const Piece& piece) override;
  Json tool_calls(const Reply& reply, Progress& progress) const;
  Json chat_choice(const Piece& piece, Progress& progress) const;
  Json completion_logprobs(const Piece& piece, Progress& progress) const;
  Json choice(const Piece& piece);
  Json envelope(Json choices, bool with_usage) const;

  ChoiceStyle style_;
  std::string id_;
  std::vector<Progress> answers_;
};

}  // namespace hotrow::app
