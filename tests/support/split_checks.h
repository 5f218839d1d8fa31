#pragma once

#include "scheduler/plan/planner.h"
#include "scheduler/split/split_backend.h"

// Measurements of a split that both the tests and the tools for real models make.
namespace hotrow::test {

// With free hand-overs, a plan splits every matrix by rows, however small the model.
constexpr CostModel free_handovers{.gpu_step_seconds = 0, .handover_seconds = 0};

// A plan with about this share of the model's weights on the GPU. At 0 the GPU leads one layer and has almost no rows.
Placement place_share(const Model& model, size_t context, double share, const CostModel& costs = free_handovers);

// Any rows, neurons, caches, head and first layer: more than a planner would ever choose.
Placement random_placement(const Model& model, size_t context, unsigned seed);

// Decodes `tokens` on the CPU, and on `split` with the CPU's choices. Returns the mean KL between the two.
double replayed_divergence(cpu::Team& team, const Model& model, SplitBackend& split, std::span<const Token> tokens);

struct ExpertOutcome {
  double hit_share = 0;  // of expert reads that found the expert on the GPU
  double moves_per_token = 0;
  double seconds_per_token = 0;  // simulated
};

// Follows a trace of router choices, [tokens, layers, experts_used], with `frames` experts of each layer on the GPU.
// Time is the CPU's reads and the GPU's, overlapped in each layer, plus every move in full: its copy into pinned
// memory and its way over PCIe, as if neither overlapped anything.
ExpertOutcome simulate_experts(const Model& model, std::span<const ExpertChoice> trace, size_t frames, bool moving);

}  // namespace hotrow::test
