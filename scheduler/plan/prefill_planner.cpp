#include "scheduler/plan/prefill_planner.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "gpu/model/cache_memory.h"
#include "gpu/model/footprint.h"
#include "gpu/model/workspace.h"
#include "gpu/prefill/tiled_products.h"
#include "runtime/base/error.h"
#include "runtime/weights/codes.h"

namespace hotrow {
namespace {

using gpu::TiledProducts;

// Tiles displace weights that every token reads, so they get little of the budget.
constexpr uint64_t budget_for_each_tile_weight = 400, budget_for_each_workspace_byte = 256, most_reserved_share = 4;
constexpr size_t most_tile_weights = 64 * MiB, most_library_workspace = 32 * MiB;

// A larger streamed batch sends the weights less often, but its activations displace some. It is chosen for this
// request.
constexpr size_t usual_prompt = 4096, usual_answer = 256;
// Cards from the P40 to the RTX 4090 prefill 20 to 100 products in the time that they read a byte.
constexpr double gpu_products_for_each_byte = 50;

// Rows that are on the CPU.
struct HostRows {
  double bytes = 0;
  double weights = 0;

  void add(const ProductSpec& product, const Matrix& matrix, RowSplit placed) {
    const RowSplit all = RowSplit::all_of(matrix);
    const double share = static_cast<double>(std::max(all.coarse - placed.coarse, all.fine - placed.fine)) / all.coarse;
    const auto* packed = std::get_if<PackedMatrix>(&matrix);
    bytes += packed != nullptr
                 ? static_cast<double>(packed->plane_rows(codes::coarse, placed.coarse, all.coarse).size() +
                                       packed->plane_rows(codes::fine, placed.fine, all.fine).size())
                 : share * static_cast<double>(std::get<SourceMatrix>(matrix).bytes());
    weights += share * static_cast<double>(product.weights());
  }
  double sending_seconds(const MachineRates& rates) const { return bytes / rates.stream_bytes_per_second; }
  double cpu_seconds(double tokens, const MachineRates& rates) const {
    return bytes / rates.cpu_bytes_per_second + tokens * weights / rates.cpu_products_per_second;
  }
  // The tokens from which sending them is faster.
  size_t break_even(const MachineRates& rates) const {
    if (weights == 0) return 0;
    const double spare_seconds = std::max(0.0, sending_seconds(rates) - cpu_seconds(0, rates));
    return static_cast<size_t>(std::ceil(spare_seconds * rates.cpu_products_per_second / weights));
  }
};

// What a placement leaves to the CPU in a long batch.
struct HostWork {
  struct Expert {
    HostRows rows;
    double frequency = 0;
  };

  HostWork(const Model& model, const Placement& placement) {
    const CacheLayout layout(model, placement.capacity);
    for (const LayerSpec& spec : model.config.specs) {
      const LayerPlacement& placed = placement.layers[spec.index];
      attends |= gpu::CacheMemory::is_visitor(layout, placement, spec.index);
      for (const ProductSpec& product : spec.products) {
        if (model.matrices(product).empty()) {  // predicted neurons
          dense.weights += static_cast<double>(product.uses_per_token * product.weights());
        } else if (!product.routed) {
          dense.add(product, model.matrices(product).front(), placed.rows[product].front());
        }
      }
      if (model.layers[spec.index].neurons) continue;
      for (size_t index = 0; spec.has_router() && index < spec.router().experts; ++index) {
        if (placed.is_resident(spec, index)) continue;
        Expert expert{.frequency = use_frequency(model.matrices(spec.gate_up())[index])};
        for (const ProductSpec& product : spec.routed_products()) {
          expert.rows.add(product, model.matrices(product)[index], {});
          all_experts.add(product, model.matrices(product)[index], {});
        }
        experts.push_back(expert);
      }
    }
  }

  bool is_empty() const { return !attends && dense.weights == 0 && experts.empty(); }
  // The CPU's threads do the gathering, so its experts and the sending take turns.
  double streamed_seconds(size_t tokens, const MachineRates& rates) const {
    double seconds = dense.sending_seconds(rates);
    for (const Expert& expert : experts) {
      const double uses = expert.frequency * static_cast<double>(tokens);
      seconds += std::min(expert.rows.sending_seconds(rates), expert.rows.cpu_seconds(uses, rates));
    }
    return seconds;
  }

  double unstreamed_seconds(size_t tokens, const MachineRates& rates) const {
    const auto products = [&](const HostRows& rows, double uses) {
      return uses * static_cast<double>(tokens) * rows.weights / rates.cpu_products_per_second;
    };
    double seconds = products(dense, 1);
    for (const Expert& expert : experts) seconds += products(expert.rows, expert.frequency);
    return seconds;
  }

  HostRows dense;
  HostRows all_experts;
  std::vector<Expert> experts;
  bool attends = false;
};

double gpu_seconds(double products, const MachineRates& rates) {
  return products / (gpu_products_for_each_byte * rates.gpu_bytes_per_second);
}

double usual_request_seconds(const Model& model, const Plan& plan, const MachineRates& rates) {
  const size_t context = plan.placement.capacity.context, prompt = std::min(usual_prompt, context);
  const size_t batch = Batch::first_part(prompt, plan.placement.largest_batch());
  const double on_gpu = gpu_seconds(static_cast<double>(batch * model.config.active_layer_weights()), rates);
  const double on_host = HostWork(model, plan.placement).streamed_seconds(batch, rates);
  const CostModel costs{.cpu_bytes_per_second = rates.cpu_bytes_per_second,
                        .gpu_bytes_per_second = rates.gpu_bytes_per_second};
  const double token = forecast(model, plan.placement, {.position = prompt - 1}, costs).seconds;
  return static_cast<double>(divide_up(prompt, batch)) * std::max(on_gpu, on_host) + usual_answer * token;
}

// Of the card, beside the plan's own. A streamed batch has the GPU lead every layer, so it needs all their small
// arrays.
uint64_t reserved_bytes(const Model& model, const Placement& placement, const gpu::PrefillPath& path) {
  uint64_t bytes = TiledProducts::device_bytes(TiledProducts::limits_for(model, placement.largest_batch()), path);
  if (!path.streams()) return bytes;
  for (size_t layer = 0; layer < placement.first_gpu_layer; ++layer) bytes += gpu::footprint::layer(model, layer);
  const CacheLayout layout(model, placement.capacity, placement.largest_batch());
  return bytes + gpu::CacheMemory::visitors_footprint(layout, placement);
}

// Keeps those bytes back, which depend on the plan in turn.
std::optional<Plan> plan_with_room(const Model& model, PlanRequest request, std::optional<Plan> plan,
                                   const gpu::PrefillPath& path) {
  const uint64_t budget = request.budget;
  while (plan) {
    const uint64_t reserved = reserved_bytes(model, plan->placement, path);
    if (plan->gpu_bytes + reserved <= budget) {
      plan->gpu_bytes += reserved;
      return plan;
    }
    if (reserved > budget / most_reserved_share) break;
    request.budget = budget - reserved;
    plan = plan_split(model, request);
  }
  return std::nullopt;
}

std::optional<Plan> plan_streaming(const Model& model, PlanRequest request, const Plan& plain,
                                   const gpu::PrefillPath& path, const MachineRates& rates) {
  const size_t most = std::min({usual_prompt, request.capacity.context, gpu::most_batch_tokens(model.config)});
  std::optional<Plan> best;
  double best_seconds = INFINITY;
  for (size_t batch = plain.placement.max_batch; batch < 2 * most; batch *= 2) {
    if (std::min(batch, most) < path.streams_from) continue;
    request.streamed_batch = std::min(batch, most);
    std::optional<Plan> plan = plan_with_room(model, request, plan_split(model, request), path);
    const double seconds = plan ? usual_request_seconds(model, *plan, rates) : INFINITY;
    if (seconds >= best_seconds) break;
    best = std::move(plan);
    best_seconds = seconds;
  }
  return best;
}

void set_tile_sizes(const Model& model, uint64_t budget, gpu::PrefillPath& path) {
  const TiledProducts::Limits limits = TiledProducts::limits_for(model, 1);
  const size_t least = TiledProducts::least_tile_weights(limits);
  // As large as a matrix, or as all of a layer's experts, since a streamed tile takes many of those.
  const size_t useful = std::max(least / codes::tile * round_up(limits.length, codes::tile),
                                 limits.experts * limits.least_expert_weights);
  path.tile_weights = std::max(least, std::min({budget / budget_for_each_tile_weight, most_tile_weights, useful}));
  path.library_workspace =
      path.library ? std::min(most_library_workspace, std::bit_floor(budget / budget_for_each_workspace_byte)) : 0;
}

}  // namespace

std::optional<Plan> plan_with_prefill(const Model& model, const PlanRequest& request, gpu::PrefillPath& path,
                                      FunctionRef<MachineRates()> find_rates) {
  std::optional<Plan> plain = plan_split(model, request);
  if (!plain) return plain;
  set_tile_sizes(model, request.budget, path);
  std::optional<Plan> tiled = path.library ? plan_with_room(model, request, plain, path) : std::nullopt;

  // Predicted neurons are read too sparsely to be worth sending.
  if ((path.kernel || !model.packing) && model.largest_rank() == 0) {
    if (const HostWork work(model, (tiled ? tiled : plain)->placement); !work.is_empty()) {
      const MachineRates rates = find_rates();
      path.streams_from = std::max(path.least_tokens, work.dense.break_even(rates));
      path.least_streamed_uses = work.all_experts.break_even(rates);
      if (std::optional<Plan> plan = plan_streaming(model, request, *plain, path, rates)) {
        plan->pinned_tile_bytes = TiledProducts::pinned_bytes(TiledProducts::limits_for(model, 1), path);
        plan->rates = rates;
        return plan;
      }
      path.streams_from = SIZE_MAX;
    }
  }
  if (!path.library) return plain;
  if (tiled && path.least_tokens <= tiled->placement.max_batch) return tiled;
  const std::string problem =
      fmt::format("a VRAM budget of {} with a context of {} has no room for tiles and batches of {} tokens",
                  format_bytes(request.budget), request.capacity.context, path.least_tokens);
  if (path.forced) throw Error(problem, "raise --vram-budget or -c, or use --gemm auto");
  path = {.reason = problem, .own_instruction = path.own_instruction};
  return plain;
}

double prefill_products(const ModelConfig& config, size_t tokens) {
  size_t products = config.active_layer_weights();
  for (const LayerSpec& layer : config.specs) {
    const AttentionSpec& attention = layer.attention();
    const size_t seen = tokens / 2 - attention.first_seen(tokens / 2);
    products += 4 * seen * attention.heads * (attention.head_size + attention.value_size());
  }
  return static_cast<double>(products);
}

double prefill_rate(const Model& model, const Placement& placement, size_t batch, const MachineRates& rates) {
  const double tokens = static_cast<double>(batch), products = prefill_products(model.config, batch);
  if (placement.first_gpu_layer == model.config.layers) return rates.cpu_products_per_second / products;
  const HostWork work(model, placement);
  const double on_host = std::min(model.largest_rank() == 0 ? work.streamed_seconds(batch, rates) : INFINITY,
                                  work.unstreamed_seconds(batch, rates));
  return tokens / std::max(gpu_seconds(tokens * products, rates), on_host);
}

}  // namespace hotrow
