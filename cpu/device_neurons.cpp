// The steps of a layer with a neuron predictor.
#include <algorithm>
#include <cmath>

#include "cpu/device.h"

namespace hotrow::cpu {

void Device::predict_neurons(size_t layer) {
  const NeuronFfn& ffn = *model_.layers[layer].neurons;
  const size_t tokens = batch_.tokens.size();
  traffic_.layer_bytes += stored_.multiply(ffn.reduce, token_uses(ffn.trained ? residual_ : normed_, branch_, tokens));
  if (ffn.trained) {
    for_each_token(tokens, [&](size_t token, size_t /*thread*/) {
      team_.kernels().activate({.activation = Activation::relu, .gated = false}, branch_[token], nullptr, ffn.rank());
    });
  }
  for (size_t index = 0; index < config_.specs[layer].ffns.size(); ++index) {
    traffic_.layer_bytes += neurons_.score(ffn, neuron_work(layer, index, branch_), always_gemm());
  }
}

NeuronWork Device::neuron_work(size_t layer, size_t ffn, RowsView inputs) const {
  const LayerSpec& spec = config_.specs[layer];
  return {.layer = spec,
          .ffn = ffn,
          .tokens = batch_.tokens.size(),
          .choices = choices_,
          .rows = {.inputs = inputs, .scores = neuron_rows(spec.gate_up(ffn)), .sums = branch_}};
}

void Device::show_scores(size_t layer, std::span<const NeuronWork> ffns) {
  std::vector<float> scores(config_.specs[layer].all_neurons());
  for (size_t token = 0; token < batch_.tokens.size(); ++token) {
    std::ranges::fill(scores, -INFINITY);
    for (const NeuronWork& work : ffns) {
      const size_t per_token = work.uses() / work.tokens;
      for (size_t index = token * per_token; index < (token + 1) * per_token; ++index) {
        const NeuronUse use = work.use(index);
        std::copy_n(use.scores, use.count, &scores[use.first]);
      }
    }
    observer_->observe_neurons(layer, {ffns.front().rows.inputs[token], config_.width}, scores);
  }
}

NeuronBatching Device::neuron_batching() const {
  if (batch_.reading != Reading::every_row) return NeuronBatching::never;
  return always_gemm() ? NeuronBatching::always : NeuronBatching::where_faster;
}

void Device::multiply_neurons(size_t layer, const NeuronHandover& handover, std::span<const uint32_t> on_gpu) {
  const LayerSpec& spec = config_.specs[layer];
  std::ranges::copy(handover.choices, choices_.begin());
  std::array both = {neuron_work(layer, 0, handover.inputs), neuron_work(layer, spec.ffns.size() - 1, handover.inputs)};
  for (NeuronWork& work : both) work.rows.scores = handover.scores[work.ffn];
  const std::span<const NeuronWork> ffns = std::span(both).first(spec.ffns.size());
  if (observer_ != nullptr) show_scores(layer, ffns);
  for (size_t token = 0; token < batch_.tokens.size(); ++token) std::fill_n(handover.sums[token], config_.width, 0.F);
  for (const NeuronWork& work : ffns) {
    const ProductSpec& down = spec.down(work.ffn);
    work.leave_out(on_gpu);
    // A batch would read the GPU's rows too.
    traffic_.layer_bytes += neurons_.multiply(*model_.layers[layer].neurons, work,
                                              on_gpu.empty() ? neuron_batching() : NeuronBatching::never);
    for_each_token(work.tokens, [&](size_t token, size_t /*thread*/) {
      for (size_t use = token * down.uses_per_token; use < (token + 1) * down.uses_per_token; ++use)
        team_.kernels().add_scaled(handover.sums[token], branch_[use], weight_of(down, use), config_.width);
    });
  }
}

void Device::add_neurons(size_t layer) {
  const LayerSpec& spec = config_.specs[layer];
  const NeuronFfn& ffn = *model_.layers[layer].neurons;
  const std::array both = {neuron_work(layer, 0, normed_), neuron_work(layer, spec.ffns.size() - 1, normed_)};
  const std::span<const NeuronWork> ffns = std::span(both).first(spec.ffns.size());
  if (observer_ != nullptr) show_scores(layer, ffns);
  for (const NeuronWork& work : ffns) {
    const ProductSpec& down = spec.down(work.ffn);
    traffic_.layer_bytes += neurons_.multiply(ffn, work, neuron_batching());
    for (size_t token = 0; !down.routed && token < work.tokens; ++token) {
      team_.kernels().add_scaled(branch_[token], ffn.down.bias.data(), 1, ffn.down.bias.size());
    }
    add_branch(down);
  }
}

}  // namespace hotrow::cpu
