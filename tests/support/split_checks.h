#pragma once

#include "scheduler/plan/planner.h"
#include "scheduler/split/split_backend.h"

// Measurements of a split that both the tests and the tools for real models make.
namespace hotrow::test {

// With free hand-overs, a plan splits every matrix by rows, however small the model.
constexpr CostModel free_handovers{.gpu_step_seconds = 0, .handover_seconds = 0};

// A plan with about this share of the model's weights on the GPU. At 0 the GPU leads one layer and has almost no rows.
Placement place_share(const Model& model, size_t context, double share, const CostModel& costs = free_handovers);

// All on the card but the experts, of which each layer has the `frames` that were most used when it was packed.
Placement place_experts(const Model& model, size_t context, size_t frames);

// Any rows, neurons, caches, head and first layer: more than a planner would ever choose.
Placement random_placement(const Model& model, size_t context, unsigned seed);

// Of the rows that the use reads, those past `split`.
double bytes_selected(const Model& model, const PackedMatrix& matrix, RowSplit split, const MatrixUse& use);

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

struct PricedOutcome {
  double kl = 0;
  double cpu_bytes = 0;  // for each token, of the rows of its experts and of copying those that move
  double gpu_bytes = 0;  // for each token, of its rows
  double miss_share = 0;
};

// Scores a placement's prices on the CPU alone, with experts moving as they do in a split. The text is cut at the
// placement's context, a multiple of 8. `reference` is its logits, [tokens, vocabulary].
PricedOutcome replay_prices(cpu::Team& team, const Model& model, Placement placement, std::span<const Token> tokens,
                            std::span<const float> reference);

}  // namespace hotrow::test
