#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/base/json.h"
#include "scheduler/serving/job.h"

namespace hotrow::app {

// The model that is served, and the defaults of its requests.
struct ServedModel {
  const TokenRules& rules;
  size_t context;
  std::vector<std::string> names;  // that a request may call it; responses use the first
  std::optional<ChatTemplate> chat;
  std::string why_no_chat;
  SamplerOptions sampling;
  bool has_repeat_penalty = false;  // otherwise /completion has PowerInfer's
  bool seeded = false;              // otherwise each request draws a seed

  // Throws a Refusal if `name` is another model's.
  void require_name(const std::string& name) const;
};

enum class Dialect {
  chat,        // /v1/chat/completions
  completion,  // /v1/completions
  powerinfer,  // /completion
};

// How a request wants its answers written.
struct Style {
  Dialect dialect;
  bool stream = false;
  bool stream_usage = false;
  bool echo = false;
  std::vector<std::string> prompts;  // completion: each as text
  Json given_prompt;                 // powerinfer
};

struct Call {
  serving::Job job;
  Style style;
};

// Throws a Refusal that names the parameter, or an Error.
Call read_call(const ServedModel& served, Dialect dialect, std::string_view body);

}  // namespace hotrow::app
