#include "cpu/delta_net.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace hotrow::cpu {
namespace {

// A smaller decay counts as 0. It would leave denormal numbers in the state, which are slow.
constexpr float least_log_decay = -30;

float softplus(float x) { return std::max(x, 0.F) + std::log1p(std::exp(-std::fabs(x))); }

// Replaces `x` by its convolution, and moves it into `history`, which is [taps - 1, size] with the oldest first.
void convolve(const DeltaNetSpec& spec, const float* weights, float* history, float* x, size_t size) {
  std::array<float, max_head_size> given;
  std::copy_n(x, size, given.begin());
  std::fill_n(x, size, 0.F);
  for (size_t tap = 0; tap < spec.taps; ++tap) {
    const float* input = tap + 1 < spec.taps ? history + tap * size : given.data();
    const float* weight = weights + tap * spec.channels();
#pragma omp simd
    for (size_t i = 0; i < size; ++i) x[i] += weight[i] * input[i];
    if (tap > 0) std::copy_n(input, size, history + (tap - 1) * size);
  }
}

void set_length(float* x, size_t size, float length) {
  float energy = 0;
#pragma omp simd reduction(+ : energy)
  for (size_t i = 0; i < size; ++i) energy += x[i] * x[i];
  const float scale = length / std::sqrt(energy + DeltaNetSpec::length_epsilon);
#pragma omp simd
  for (size_t i = 0; i < size; ++i) x[i] *= scale;
}

}  // namespace

DeltaNet::DeltaNet(Team& team, const Model& model, const KvCache& cache) : team_(team), model_(model), cache_(cache) {
  for (const CacheLayout::Layer& layer : cache.layout().layers) {
    states_.emplace_back(cache.layout().states() * layer.state_bytes / sizeof(float));
  }
}

void DeltaNet::for_each_run(size_t layer, size_t first, size_t count,
                            FunctionRef<void(size_t token, size_t end, float* part)> action) const {
  const size_t state_floats = model_.config.specs[layer].delta_net().state_floats();
  const auto part_of = [&](Page state) { return states_[layer].data() + state * state_floats + first; };
  const std::span<const StateUpdate> updates = cache_.state_updates();
  for (size_t token = 0; token < updates.size();) {
    const auto [from, to] = updates[token];
    size_t end = token + 1;
    while (end < updates.size() && updates[end].from == to && updates[end].to == to) ++end;
    if (from == no_page) {
      std::fill_n(part_of(to), count, 0.F);
    } else if (from != to) {
      std::copy_n(part_of(from), count, part_of(to));
    }
    action(token, end, part_of(to));
    token = end;
  }
}

// `head` counts those of the queries, the keys and the values.
void DeltaNet::prepare_head(size_t layer, size_t head, RowsView inputs) const {
  const DeltaNetSpec& spec = model_.config.specs[layer].delta_net();
  const bool is_value = head >= 2 * spec.key_heads;
  const size_t size = is_value ? spec.value_size : spec.key_size;
  const size_t channel = is_value ? 2 * spec.keys() + (head - 2 * spec.key_heads) * size : head * size;
  const float length = head < spec.key_heads ? 1 / std::sqrt(static_cast<float>(size)) : 1;
  const float* weights = &model_.layers[layer].vectors[Vector::convolution][channel];
  const NeuronRule activation{.activation = model_.config.neuron.activation, .gated = false};
  const size_t first = spec.value_heads * spec.head_state_floats() + (spec.taps - 1) * channel;
  for_each_run(layer, first, (spec.taps - 1) * size, [&](size_t token, size_t end, float* history) {
    for (; token < end; ++token) {
      float* x = inputs[token] + channel;
      convolve(spec, weights, history, x, size);
      team_.kernels().activate(activation, x, nullptr, size);
      if (!is_value) set_length(x, size, length);
    }
  });
}

void DeltaNet::prepare_rates(size_t layer, RowsView inputs) const {
  const DeltaNetSpec& spec = model_.config.specs[layer].delta_net();
  const auto& vectors = model_.layers[layer].vectors;
  for (size_t token = 0; token < cache_.state_updates().size(); ++token) {
    float *betas = inputs[token] + spec.first_beta(), *steps = inputs[token] + spec.first_time_step();
    for (size_t head = 0; head < spec.value_heads; ++head) {
      betas[head] = RouterRule::logistic(betas[head]);
      const float log_decay =
          vectors[Vector::decay_rate][head] * softplus(steps[head] + vectors[Vector::time_step_bias][head]);
      steps[head] = log_decay < least_log_decay ? 0 : std::exp(log_decay);
    }
  }
}

void DeltaNet::update_head(size_t layer, size_t head, RowsView inputs, RowsView out) const {
  const Kernels& kernels = team_.kernels();
  const DeltaNetSpec& spec = model_.config.specs[layer].delta_net();
  const size_t size = spec.value_size, query = spec.key_head_of(head) * spec.key_size, output = head * size;
  const Norm norm{model_.layers[layer].vectors[Vector::state_norm].data(), nullptr, size, model_.config.norm_epsilon};
  const size_t floats = spec.head_state_floats();
  for_each_run(layer, head * floats, floats, [&](size_t token, size_t end, float* state) {
    const float* first = inputs[token];
    kernels.delta_rule({.state = state,
                        .key_size = spec.key_size,
                        .value_size = size,
                        .tokens = end - token,
                        .query = first + query,
                        .key = first + spec.keys() + query,
                        .value = first + 2 * spec.keys() + output,
                        .beta = first + spec.first_beta() + head,
                        .decay = first + spec.first_time_step() + head,
                        .stride = inputs.stride,
                        .out = out[token] + output,
                        .out_stride = out.stride});
    for (; token < end; ++token) {
      std::array<float, max_head_size> normed;
      float* result = out[token] + output;
      kernels.normalize(result, norm, normed.data());
      std::copy_n(inputs[token] + spec.channels() + output, size, result);
      kernels.activate({.activation = Activation::silu}, result, normed.data(), size);
    }
  });
}

uint64_t DeltaNet::run(size_t layer, RowsView inputs, RowsView out) {
  const DeltaNetSpec& spec = model_.config.specs[layer].delta_net();
  team_.run(1 + 2 * spec.key_heads + spec.value_heads, [&](size_t task, size_t /*thread*/) {
    if (task == 0) return prepare_rates(layer, inputs);
    prepare_head(layer, task - 1, inputs);
  });
  team_.run(spec.value_heads, [&](size_t head, size_t /*thread*/) { update_head(layer, head, inputs, out); });
  return cache_.state_updates().size() * cache_.layout().layers[layer].state_bytes;
}

}  // namespace hotrow::cpu
