#include "scheduler/plan/prefill_planner.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "gpu/model/footprint.h"
#include "gpu/prefill/tiled_products.h"
#include "runtime/base/error.h"
#include "runtime/weights/codes.h"

namespace hotrow {
namespace {

using gpu::TiledProducts;

// Tiles displace weights that every token reads, so they get little of the budget.
constexpr uint64_t budget_for_each_tile_weight = 400, budget_for_each_workspace_byte = 256, most_reserved_share = 4;
constexpr size_t most_tile_weights = 64 * MiB, most_library_workspace = 32 * MiB;

// Keeps `reserved(plan)` bytes back, which depends on the plan in turn.
template <class Reserved>
std::optional<Plan> plan_with_room(const Model& model, PlanRequest request, std::optional<Plan> plan,
                                   Reserved reserved) {
  const uint64_t budget = request.budget;
  while (plan && plan->gpu_bytes + reserved(*plan) > budget) {
    if (reserved(*plan) > budget / most_reserved_share) return std::nullopt;
    request.budget = budget - reserved(*plan);
    plan = plan_split(model, request);
  }
  if (plan) plan->gpu_bytes += reserved(*plan);
  return plan;
}

}  // namespace

size_t streaming_break_even(const Model& model, const Placement& placement, const StreamingCosts& costs) {
  double bytes = 0, products = 0;  // all the CPU's rows cross the bus, but a token meets only its own experts'
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    for (const ProductSpec& product : model.config.specs[layer].products) {
      for (size_t expert = 0; expert < model.matrices(product).size(); ++expert) {
        const Matrix& matrix = model.matrices(product)[expert];
        const RowSplit all = RowSplit::all_of(matrix), placed = placement.layers[layer].rows[product][expert];
        const size_t coarse = all.coarse - placed.coarse, fine = all.fine - placed.fine;
        const double share = static_cast<double>(std::max(coarse, fine)) / all.coarse;
        const auto* packed = std::get_if<PackedMatrix>(&matrix);
        bytes += packed != nullptr
                     ? static_cast<double>(packed->plane_rows(codes::coarse, placed.coarse, all.coarse).size() +
                                           packed->plane_rows(codes::fine, placed.fine, all.fine).size())
                     : share * static_cast<double>(std::get<SourceMatrix>(matrix).bytes());
        products += share * static_cast<double>(product.weights() * product.uses_per_token) /
                    static_cast<double>(product.matrices);
      }
    }
  }
  if (products == 0) return SIZE_MAX;
  return static_cast<size_t>(
      std::ceil(bytes / costs.stream_bytes_per_second / (products / costs.cpu_products_per_second)));
}

std::optional<Plan> plan_with_prefill(const Model& model, const PlanRequest& request, gpu::PrefillPath& path,
                                      const StreamingCosts& costs) {
  std::optional<Plan> plain = plan_split(model, request);
  if (!plain) return plain;
  const auto limits_of = [&](const Plan& plan) { return TiledProducts::limits_for(model, plan.placement.max_batch); };
  const TiledProducts::Limits limits = limits_of(*plain);
  const size_t least = TiledProducts::least_tile_weights(limits),
               largest = least / codes::tile * round_up(limits.length, codes::tile);
  path.tile_weights =
      std::max(least, std::min({request.budget / budget_for_each_tile_weight, most_tile_weights, largest}));
  path.library_workspace =
      path.library ? std::min(most_library_workspace, std::bit_floor(request.budget / budget_for_each_workspace_byte))
                   : 0;
  // A streamed batch has the GPU lead every layer, so it needs the small arrays of them all.
  const auto reserved = [&](const Plan& plan) {
    uint64_t bytes = TiledProducts::device_bytes(limits_of(plan), path);
    for (size_t layer = 0; path.streams() && layer < plan.placement.first_gpu_layer; ++layer)
      bytes += gpu::footprint::layer(model, layer);
    return bytes;
  };

  // Predicted neurons are read too sparsely to be worth sending.
  if ((path.kernel || !model.packing) && model.largest_rank() == 0) {
    path.streams_from = std::max(path.least_tokens, streaming_break_even(model, plain->placement, costs));
    std::optional<Plan> plan = path.streams() ? plan_with_room(model, request, plain, reserved) : std::nullopt;
    if (plan && path.streams_from <= plan->placement.max_batch) {
      plan->pinned_tile_bytes = TiledProducts::pinned_bytes(limits, path);
      return plan;
    }
    path.streams_from = SIZE_MAX;
  }
  if (!path.library) return plain;
  if (std::optional<Plan> plan = plan_with_room(model, request, plain, reserved);
      plan && path.least_tokens <= plan->placement.max_batch)
    return plan;
  const std::string problem =
      fmt::format("a VRAM budget of {} with a context of {} has no room for tiles and batches of {} tokens",
                  format_bytes(request.budget), request.capacity.context, path.least_tokens);
  if (path.forced) throw Error(problem, "raise --vram-budget or -c, or use --gemm auto");
  path = {.reason = problem, .own_instruction = path.own_instruction};
  return plain;
}

}  // namespace hotrow
