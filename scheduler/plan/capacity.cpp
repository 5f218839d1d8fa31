#include "scheduler/plan/capacity.h"

#include <algorithm>

#include "scheduler/plan/host_memory.h"

namespace hotrow {
namespace {

constexpr size_t least_default_context = 4096;
constexpr double cache_share_of_memory = 0.5;  // of what the weights leave; the desktop needs some too

// A cache on the card displaces weights. Up to this many tokens are worth a tenth of the speed. More must be free.
constexpr size_t worthwhile_tokens = 32768;
constexpr double worthwhile_speed = 0.9, undiminished_speed = 0.995;
constexpr double budget_without_tiles = 0.97;  // prefill keeps the rest for itself

struct CapacityCost {
  bool fits_host = true;
  double seconds = 0;  // for a token, early in the context
  size_t gpu_attention_layers = 0;

  bool is_worth(size_t tokens, const CapacityCost& least) const {
    if (tokens <= worthwhile_tokens) return seconds * worthwhile_speed <= least.seconds;
    return seconds * undiminished_speed <= least.seconds && gpu_attention_layers >= least.gpu_attention_layers;
  }
};

CapacityCost cost_of(const Model& model, const Capacity& capacity, uint64_t memory, const PlanRequest* split) {
  std::optional<Plan> plan;
  if (split != nullptr) {
    PlanRequest request = *split;
    request.capacity = capacity;
    request.budget = static_cast<uint64_t>(budget_without_tiles * static_cast<double>(request.budget));
    plan = plan_split(model, request);
  }
  const uint64_t cache = host_memory(model, capacity, 1, plan ? &*plan : nullptr).cache;
  const uint64_t weights = host_weight_bytes(model, plan ? &*plan : nullptr);
  const auto left = static_cast<double>(memory - std::min(memory, weights));
  const Workload workload{.position = std::min(capacity.context, least_default_context) / 2};
  return {.fits_host = static_cast<double>(cache) <= cache_share_of_memory * left,
          .seconds = plan ? forecast(model, plan->placement, workload, {}).seconds : 0,
          .gpu_attention_layers = plan ? plan->placement.gpu_attention_layers() : 0};
}

}  // namespace

CapacityChoice choose_capacity(const Model& model, const CapacityRequest& request, uint64_t memory,
                               const PlanRequest* split) {
  const size_t longest = request.context > 0 ? request.context : model.config.max_context;
  const auto holding = [&](size_t tokens) {
    return Capacity{.context = std::min(tokens, longest),
                    .sequences = request.sequences,
                    .pool_tokens = tokens,
                    .types = request.types,
                    .draft_states = request.draft_states};
  };
  if (request.pool_tokens > 0) return {holding(request.pool_tokens), "as asked"};
  size_t tokens = request.context > 0 ? longest : std::min(longest, least_default_context);
  const size_t most = request.sequences * longest;
  const CapacityCost least = tokens < most ? cost_of(model, holding(tokens), memory, split) : CapacityCost();
  std::string obstacle;
  while (tokens < most && obstacle.empty()) {
    const size_t more = std::min(2 * tokens, tokens < longest ? longest : most);
    const CapacityCost cost = cost_of(model, holding(more), memory, split);
    if (!cost.fits_host) {
      obstacle = "more would take over half of the memory that the weights leave";
    } else if (!cost.is_worth(more, least)) {
      obstacle = "more would push weights or attention off the gpu";
    } else {
      tokens = more;
    }
  }
  if (tokens < longest) return {holding(tokens), obstacle + "; -c sets it"};
  const std::string origin = longest == model.config.max_context ? "the model's limit" : "as asked";
  return {holding(tokens), obstacle.empty() ? origin : origin + "; in the pool, " + obstacle};
}

}  // namespace hotrow
