#include "scheduler/plan/draft_planner.h"

#include <cmath>

namespace hotrow {
namespace {

constexpr size_t usual_draft_tokens = 3;
constexpr size_t least_context = 8;  // for an assistant, which runs one token at a time and keeps none
// Of each draft token. Three then give the 2.4 tokens a pass that is published for MTP heads.
constexpr double usual_chance = 0.664;
constexpr size_t budgets_tried = 4;
constexpr double budget_with_tiles = 1.04;  // prefill keeps some for itself

// In bytes.
struct ExpertReads {
  Forecast::Reads of_one;
  Forecast::Reads of_union;
};

ExpertReads expert_reads(const Model& model, const Plan* plan, size_t tokens) {
  ExpertReads reads;
  for (const LayerSpec& spec : model.config.specs) {
    for (const ProductSpec& product : spec.routed_products()) {
      const std::vector<Matrix>& experts = model.matrices(product);
      for (size_t expert = 0; expert < experts.size(); ++expert) {
        const double bytes = model.packing
                                 ? model.packing->bits_read_per_weight * static_cast<double>(product.weights()) / 8
                                 : static_cast<double>(std::get<SourceMatrix>(experts[expert]).bytes());
        const double frequency = std::min(1.F, use_frequency(experts[expert]));
        const bool on_gpu = plan != nullptr && plan->placement.layers[spec.index].is_resident(spec, expert);
        const auto device = on_gpu ? &Forecast::Reads::gpu : &Forecast::Reads::cpu;
        reads.of_one.*device += bytes * frequency;
        reads.of_union.*device += bytes * (1 - std::pow(1 - frequency, tokens));
      }
    }
  }
  return reads;
}

}  // namespace

double pass_seconds(const Model& model, const Plan* plan, size_t tokens, const CostModel& costs) {
  const double cpu_bytes = plan != nullptr ? plan->cpu_bytes_per_token
                                           : layer_reads(model, {}) + head_reads(model, Workload().head_refined_share);
  const double gpu_bytes = plan != nullptr ? plan->gpu_bytes_per_token : 0;
  const ExpertReads experts = expert_reads(model, plan, tokens);
  const auto further_bytes = [&](double of_one, double of_experts, double of_union, double share) {
    const double read = std::max(0.0, of_union - of_experts), shared = static_cast<double>(tokens - 1) * of_one - read;
    return read + share * std::max(0.0, shared);
  };
  return (plan != nullptr ? plan->seconds : cpu_bytes / costs.cpu_bytes_per_second) +
         further_bytes(cpu_bytes, experts.of_one.cpu, experts.of_union.cpu, costs.cpu_further_token_share) /
             costs.cpu_bytes_per_second +
         further_bytes(gpu_bytes, experts.of_one.gpu, experts.of_union.gpu, costs.gpu_further_token_share) /
             costs.gpu_bytes_per_second;
}

double drafted_seconds(const Model& model, const Plan* plan, double step_seconds, const CostModel& costs) {
  double best = pass_seconds(model, plan, 1, costs), tokens = 1;
  for (size_t drafts = 1; drafts <= usual_draft_tokens; ++drafts) {
    tokens += std::pow(usual_chance, drafts);
    best = std::min(
        best, (pass_seconds(model, plan, 1 + drafts, costs) + static_cast<double>(drafts) * step_seconds) / tokens);
  }
  return best;
}

Capacity drafter_capacity(const Model& drafter, Capacity followed) {
  if (drafter.config.is_assistant()) return {.context = least_context, .types = followed.types};
  followed.context = std::min(followed.context, drafter.config.max_context);
  followed.pool_tokens = std::min(followed.pool_tokens, followed.sequences * followed.context);
  followed.draft_states = followed.sequences * usual_draft_states;  // they are held from one draft to the next
  return followed;
}

uint64_t plan_drafter_budget(const Model& model, const Model& drafter, const PlanRequest& request,
                             const CostModel& costs) {
  const Planner models(model, request.capacity, request.split_neurons, costs);
  const Planner drafters(drafter, drafter_capacity(drafter, request.capacity), request.split_neurons, costs);
  const std::optional<Plan> largest = drafters.split(request.budget / 2);
  if (!largest) return 0;
  const double all = budget_with_tiles * static_cast<double>(std::max(largest->gpu_bytes, least_budget(drafter)));
  uint64_t best = 0;
  double best_seconds = INFINITY;
  for (size_t share = 0; share <= budgets_tried; ++share) {
    const auto budget = static_cast<uint64_t>(all * static_cast<double>(share) / budgets_tried);
    const std::optional<Plan> rest = models.split(request.budget - budget, request.gpu_layers);
    if (!rest) break;
    const std::optional<Plan> own = drafters.split(budget);
    const double seconds =
        drafted_seconds(model, &*rest, pass_seconds(drafter, own ? &*own : nullptr, 1, costs), costs);
    // As for one model, two that fit go wholly to the GPU, even if the CPU would keep up.
    const bool both_fit = share == budgets_tried && rest->cpu_bytes_per_token + largest->cpu_bytes_per_token == 0;
    if (seconds >= best_seconds && !both_fit) continue;
    best = budget;
    best_seconds = seconds;
  }
  return best;
}

}  // namespace hotrow
