#pragma once

#include "apps/api/responder.h"

// OpenAI's /v1/chat/completions, /v1/completions and /v1/models.
namespace hotrow::app {

Call read_chat_completion(const ServedModel& served, Fields& fields);
Call read_text_completion(const ServedModel& served, Fields& fields);
std::string model_body(const std::string& name, std::time_t created);
std::string model_list_body(const std::string& name, std::time_t created);

}  // namespace hotrow::app
