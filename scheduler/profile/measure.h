#pragma once

#include "cpu/device.h"
#include "predictor/placement/neuron_counter.h"
#include "scheduler/plan/planner.h"
#include "scheduler/store/profile.h"

// The three things that a profile runs the model for, all on the CPU: counts, quality and the kernels' rates.
namespace hotrow {

// Runs text with decode's selection for each token, in batches, and counts what is read.
class Profiler final : private ProductObserver {
 public:
  Profiler(cpu::Team& team, const Model& model, ModelIdentity identity, size_t context);

  // One sequence. `on_batch` is told of the tokens so far.
  void run(std::span<const Token> tokens, FunctionRef<void(uint64_t tokens)> on_batch);
  Profile finish() &&;

 private:
  void observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) override;
  void observe_neurons(size_t layer, std::span<const float> input, std::span<const float> scores) override;
  void check_expert(size_t layer, size_t first, size_t neurons);
  void check_predictor(size_t layer);

  const Model& model_;
  cpu::Device device_;
  ReadCounter rows_;
  NeuronCounter neurons_;
  Profile profile_;
  Buffer<float> logits_;
  // The tokens of this batch and layer for which every neuron is computed.
  size_t seen_ = 0;
  size_t sampled_ = 0;
  Rows sample_inputs_;  // [samples, width]
  Rows sample_scores_;  // [samples, neurons]
  Rows sample_sums_;    // [samples, gate and up]
};

// The first layers whose weights are together too large for a CPU's cache, or all of them.
size_t layers_to_time(const ModelConfig& config);

// Times each kind of kernel on those layers and the head, and sets the CPU's part of `costs`. `tokens` is any text.
void measure_cpu_rates(cpu::Team& team, const Model& model, std::span<const Token> tokens, size_t position,
                       CostModel& costs);

// prefill_products() a second, on those layers.
double measure_prefill_products(cpu::Team& team, const Model& model, std::span<const Token> tokens);

// One setting of the dial between speed and quality.
struct QualityPoint {
  double setting = 0;  // λ of a pack, or else what is added to the neuron predictors' threshold
  bool in_use = false;
  double kl = 0;
  double same_best = 0;    // the share of tokens
  double layer_bytes = 0;  // for each token
};

bool has_quality_dial(const Model& model);
// An infinitely low setting skips nothing.
Model with_setting(const Model& model, double setting);
// Against `reference`, which has the same vocabulary.
std::vector<QualityPoint> measure_quality(cpu::Team& team, const Model& model, const Model& reference,
                                          std::span<const std::vector<Token>> sequences, Reporter& reporter);

}  // namespace hotrow
