#include "cpu/stream_mixer.h"

#include <algorithm>
#include <cmath>

namespace hotrow::cpu {

float normalize_streams(const Kernels& kernels, const ModelConfig& config, const std::vector<float>& weight,
                        const float* x, float* out) {
  float energy = 0;
  for (size_t first = 0; first < weight.size(); first += config.width) {
    const float length =
        kernels.normalize(x + first, {&weight[first], nullptr, config.width, config.norm_epsilon}, out + first);
    energy += length * length;
  }
  return std::sqrt(energy);
}

StreamMixer::StreamMixer(Team& team, const Model& model, size_t max_batch)
    : team_(team),
      config_(model.config),
      spec_(config_.streams),
      stored_(team,
              {.inputs = spec_.rank > 0 ? std::max(config_.residual_floats(), spec_.rank) : 0,
               .products = 1,
               .tokens = max_batch,
               .uses_per_token = 1},
              model.exact) {
  if (spec_.rank == 0) return;
  const auto add = [&](const std::vector<float>& norm, const StreamMatrices& matrices) {
    weights_.push_back({&norm, {{{.weights = matrices.down}}}, matrices.up});
    if (matrices.inject.data != nullptr) weights_.back().down_and_inject.parts.push_back({.weights = matrices.inject});
  };
  for (const Layer& layer : model.layers) {
    for (const Branch branch : {Branch::mixer, Branch::ffn})
      add(layer.vectors[norms_of(branch).input], layer.streams(branch));
  }
  add(model.final_norm, model.head_streams());
  normed_ = Rows(max_batch, config_.residual_floats());
  projected_ = Rows(max_batch, spec_.rank + spec_.count);
  bottleneck_ = Rows(max_batch, spec_.rank + spec_.count);
  gates_ = Rows(max_batch, config_.residual_floats());
  lengths_.resize(max_batch);
  uses_.resize(max_batch);
}

size_t StreamMixer::floats_per_token(const ModelConfig& config) {
  return config.streams.rank > 0 ? 2 * (config.residual_floats() + config.streams.rank) : 0;
}

uint64_t StreamMixer::mix(size_t layer, Branch branch, RowsView streams, size_t tokens, RowsView out) {
  return mix(weights_[2 * layer + static_cast<size_t>(branch)], streams, tokens, out);
}

uint64_t StreamMixer::mix_for_head(RowsView streams, size_t tokens, RowsView out) {
  return mix(weights_.back(), streams, tokens, out);
}

void StreamMixer::activate(size_t token) const {
  const float share = 1 / static_cast<float>(spec_.count);
  float* values = bottleneck_[token];
  for (size_t i = 0; i < spec_.rank + spec_.count; ++i) values[i] = projected_[token][i] * share;
  team_.kernels().activate({.activation = Activation::silu, .gated = false}, values, nullptr, spec_.rank);
  for (float& weight : std::span(values + spec_.rank, spec_.count)) weight = 2 * RouterRule::logistic(weight);
}

void StreamMixer::average(size_t token, float* out) const {
  const size_t width = config_.width;
  team_.kernels().gate(normed_[token], gates_[token], config_.residual_floats());
  std::fill_n(out, width, 0.F);
  for (size_t stream = 0; stream < spec_.count; ++stream) {
    team_.kernels().add_scaled(out, normed_[token] + stream * width, 1 / static_cast<float>(spec_.count), width);
  }
}

uint64_t StreamMixer::mix(const Weights& weights, RowsView streams, size_t tokens, RowsView out) {
  const std::span<MatrixUse> uses = std::span(uses_).first(tokens);
  team_.run(tokens, [&](size_t token, size_t /*thread*/) {
    lengths_[token] = normalize_streams(team_.kernels(), config_, *weights.norm, streams[token], normed_[token]);
    uses[token] = {normed_[token], projected_[token]};
  });
  uint64_t bytes = stored_.multiply(weights.down_and_inject, uses);
  team_.run(tokens, [&](size_t token, size_t /*thread*/) {
    activate(token);
    uses[token] = {bottleneck_[token], gates_[token]};
  });
  bytes += stored_.multiply(weights.up, uses);
  team_.run(tokens, [&](size_t token, size_t /*thread*/) { average(token, out[token]); });
  return bytes;
}

}  // namespace hotrow::cpu
