#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "apps/api/fields.h"
#include "runtime/base/json.h"
#include "runtime/model/pooling.h"
#include "scheduler/serving/job.h"

namespace hotrow::app {

class Responder;

// The model that is served, and the defaults of its requests.
struct ServedModel {
  const TokenRules& rules;
  size_t context;
  size_t slots = 1;
  std::string name;
  std::optional<ChatTemplate> chat;
  std::string why_no_chat;
  OrderedJson template_variables = OrderedJson::object();
  std::optional<Pooling> pooling;
  SamplerOptions sampling;
  size_t max_tokens = SIZE_MAX;
  bool has_repeat_penalty = false;  // otherwise /completion has PowerInfer's
  bool seeded = false;              // otherwise each request draws a seed
};

// What a request comes to: a job, and how to write its answers; or just a response.
struct Call {
  serving::Job job;
  bool stream = false;
  std::function<std::unique_ptr<Responder>(const serving::Job&)> responder;  // empty if there is no job
  std::string response;
};

// A function, since GCC 12 destroys `job` twice if an initialiser of `response` throws.
inline Call answered_call(std::string response) { return {.response = std::move(response)}; }

// It throws a Refusal that names the parameter, or an Error. `served` must outlive the result.
using ReadCall = Call (*)(const ServedModel& served, Fields& fields);

}  // namespace hotrow::app
