#pragma once

#include "runtime/formats/container.h"
#include "scheduler/store/model_request.h"

namespace hotrow {

// Throws an Error if the pack is damaged. One that fits in memory is read whole, which also brings it in. A larger
// one's experts are left to be checked as they are first used.
void check_pack(const Container& pack, const ModelRequest& request, size_t threads);

}  // namespace hotrow
