#pragma once

#include "apps/api/responder.h"

// Anthropic's Messages API.
namespace hotrow::app {

Call read_message(const ServedModel& served, Fields& fields);
Call count_message_tokens(const ServedModel& served, Fields& fields);
std::string anthropic_error_body(const http::Refusal& refusal);

}  // namespace hotrow::app
