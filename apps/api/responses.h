#pragma once

#include "apps/api/responder.h"

// OpenAI's Responses API, without its storage.
namespace hotrow::app {

Call read_response(const ServedModel& served, Fields& fields);
Call count_response_tokens(const ServedModel& served, Fields& fields);

}  // namespace hotrow::app
