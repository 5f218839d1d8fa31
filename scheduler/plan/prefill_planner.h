#pragma once

#include "gpu/prefill/path.h"
#include "scheduler/plan/planner.h"

namespace hotrow {

// The least batch for which streaming beats the CPU; SIZE_MAX if the CPU has no rows.
size_t streaming_break_even(const Model& model, const Placement& placement, const StreamingCosts& costs);

// plan_split(), with room kept within the budget for `path`'s tiles and, where that pays, for streaming. Sets the
// path's sizes. With no room for tiles, a path that was asked for is an Error, and any other gives way and says why.
std::optional<Plan> plan_with_prefill(const Model& model, const PlanRequest& request, gpu::PrefillPath& path,
                                      const StreamingCosts& costs);

}  // namespace hotrow
