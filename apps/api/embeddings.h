#pragma once

#include "apps/api/responder.h"

// OpenAI's /v1/embeddings.
namespace hotrow::app {

Call read_embeddings(const ServedModel& served, Fields& fields);

}  // namespace hotrow::app
