#pragma once

#include "apps/api/responder.h"

// The endpoints of llama.cpp's server, whose /completion is also PowerInfer's.
namespace hotrow::app {

Call read_native_completion(const ServedModel& served, Fields& fields);
Call read_infill(const ServedModel& served, Fields& fields);
Call read_tokenize(const ServedModel& served, Fields& fields);
Call read_detokenize(const ServedModel& served, Fields& fields);
std::string props_body(const ServedModel& served);

}  // namespace hotrow::app
