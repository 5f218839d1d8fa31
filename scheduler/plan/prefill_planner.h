#pragma once

#include "gpu/prefill/path.h"
#include "runtime/base/function_ref.h"
#include "scheduler/plan/planner.h"

namespace hotrow {

// plan_split(), with room kept within the budget for `path`'s tiles and, where that pays, for streaming. Sets the
// path's sizes. With no room for tiles, a path that was asked for is an Error, and any other gives way and says why.
// It calls `find_rates` only if the CPU has work that could be streamed.
std::optional<Plan> plan_with_prefill(const Model& model, const PlanRequest& request, gpu::PrefillPath& path,
                                      FunctionRef<MachineRates()> find_rates);

// Of int8 weights, for each token of a prompt that long. Attention's products in float count as four each.
double prefill_products(const ModelConfig& config, size_t tokens);
// Tokens a second for a prompt that is taken in batches of that size, by the faster of streaming and not.
double prefill_rate(const Model& model, const Placement& placement, size_t batch, const MachineRates& rates);

}  // namespace hotrow
