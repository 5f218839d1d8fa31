#include "scheduler/packing/gradient/delta_net_gradient.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "scheduler/packing/gradient/convolution_gradient.h"

namespace hotrow {
namespace {

using HeadVector = std::array<float, max_head_size>;

// The backward pass of one thread. States are [value_size, key_size], so that each column of S is a row here.
class DeltaNetPass {
 public:
  DeltaNetPass(const cpu::Kernels& kernels, const Model& model, const MixerRecord& record, RowsView at_inputs)
      : kernels_(kernels),
        model_(model),
        config_(model.config),
        spec_(config_.specs[record.layer].delta_net()),
        vectors_(model.layers[record.layer].vectors),
        record_(record),
        at_inputs_(at_inputs),
        states_(record.tokens + 1, spec_.value_size * spec_.key_size),
        errors_(record.tokens, spec_.value_size),
        reads_(record.tokens, spec_.value_size),
        at_state_(spec_.value_size * spec_.key_size) {}

  // With its value heads, which alone share its queries and keys.
  void back_through_key_head(size_t key_head, RowsView at_outputs) {
    for (size_t head = 0; head < spec_.value_heads; ++head) {
      if (spec_.key_head_of(head) != key_head) continue;
      run_forwards(head);
      std::ranges::fill(at_state_, 0.F);
      for (size_t t = record_.tokens; t-- > 0;) {
        back_through_update(head, t, back_through_gate(head, t, at_outputs[t] + head * spec_.value_size));
      }
      back_through_convolution(columns_of(head).value, spec_.value_size, 0);
    }
    const size_t size = spec_.key_size;
    back_through_convolution(key_head * size, size, 1 / std::sqrt(static_cast<float>(size)));
    back_through_convolution(spec_.keys() + key_head * size, size, 1);
  }

 private:
  struct Columns {
    size_t query, key, value, beta, time_step;
  };

  Columns columns_of(size_t head) const {
    const size_t query = spec_.key_head_of(head) * spec_.key_size;
    return {.query = query,
            .key = spec_.keys() + query,
            .value = 2 * spec_.keys() + head * spec_.value_size,
            .beta = spec_.first_beta() + head,
            .time_step = spec_.first_time_step() + head};
  }

  // The device keeps only the last state, and the way back needs them all.
  void run_forwards(size_t head) {
    const Columns at = columns_of(head);
    const size_t size = spec_.key_size;
    for (size_t t = 0; t < record_.tokens; ++t) {
      const float* x = record_.prepared[t];
      std::fill_n(states_[t + 1], at_state_.size(), 0.F);
      kernels_.add_scaled(states_[t + 1], states_[t], x[at.time_step], at_state_.size());
      for (size_t j = 0; j < spec_.value_size; ++j) {
        float* column = states_[t + 1] + j * size;
        errors_[t][j] = x[at.value + j] - dot_product(column, x + at.key, size);
        kernels_.add_scaled(column, x + at.key, x[at.beta] * errors_[t][j], size);
        reads_[t][j] = dot_product(column, x + at.query, size);
      }
    }
  }

  // Returns the gradient at what the query read.
  HeadVector back_through_gate(size_t head, size_t t, const float* at_output) const {
    const size_t size = spec_.value_size, first_gate = spec_.channels() + head * size;
    const cpu::Norm norm{vectors_[Vector::state_norm].data(), nullptr, size, config_.norm_epsilon};
    HeadVector normed, at_read;
    kernels_.normalize(reads_[t], norm, normed.data());
    for (size_t j = 0; j < size; ++j) {
      const float gate = record_.projected[t][first_gate + j];
      const float sigmoid = RouterRule::logistic(gate);
      const float slope = spec_.sigmoid_gate ? sigmoid * (1 - sigmoid) : silu_slope(gate);
      at_inputs_[t][first_gate + j] = at_output[j] * normed[j] * slope;
      at_read[j] = at_output[j] * (spec_.sigmoid_gate ? sigmoid : gate * sigmoid);
    }
    back_through_norm(norm, reads_[t], at_read.data());
    return at_read;
  }

  // Takes at_state_ from after the token to before it.
  void back_through_update(size_t head, size_t t, const HeadVector& at_read) {
    const Columns at = columns_of(head);
    const size_t size = spec_.key_size;
    const float* x = record_.prepared[t];
    const float beta = x[at.beta], decay = x[at.time_step];
    float* out = at_inputs_[t];
    float at_beta = 0;
    for (size_t j = 0; j < spec_.value_size; ++j) {
      float* at_column = &at_state_[j * size];
      kernels_.add_scaled(out + at.query, states_[t + 1] + j * size, at_read[j], size);
      kernels_.add_scaled(at_column, x + at.query, at_read[j], size);
      const float at_change = dot_product(at_column, x + at.key, size), at_error = beta * at_change;
      at_beta += at_change * errors_[t][j];
      out[at.value + j] = at_error;
      kernels_.add_scaled(out + at.key, at_column, beta * errors_[t][j], size);
      kernels_.add_scaled(out + at.key, states_[t] + j * size, -decay * at_error, size);
      kernels_.add_scaled(at_column, x + at.key, -at_error, size);
    }
    const float at_decay = dot_product(at_state_.data(), states_[t], at_state_.size());
    for (float& element : at_state_) element *= decay;
    const float time_step = record_.projected[t][at.time_step] + vectors_[Vector::time_step_bias][head];
    out[at.beta] = at_beta * beta * (1 - beta);
    out[at.time_step] = at_decay * decay * vectors_[Vector::decay_rate][head] * RouterRule::logistic(time_step);
  }

  // Through one head's scaling to `length`, unless that is 0, then its activation and its convolution.
  void back_through_convolution(size_t channel, size_t size, float length) const {
    const Activation activation = config_.neuron.activation;
    HeadVector weights;  // scaling to a length is an RMSNorm with these
    weights.fill(length / std::sqrt(static_cast<float>(size)));
    const cpu::Norm norm{weights.data(), nullptr, size, DeltaNetSpec::length_epsilon / static_cast<float>(size)};
    const ConvolutionPass convolution(model_, record_.layer, channel, size);
    for (size_t t = 0; t < record_.tokens; ++t) {
      HeadVector sums{};
      convolution.sum(record_.projected, t, sums.data());
      if (length > 0) {
        HeadVector activated = sums;
        kernels_.activate({.activation = activation, .gated = false}, activated.data(), nullptr, size);
        back_through_norm(norm, activated.data(), at_inputs_[t] + channel);
      }
      back_through_activation(kernels_, activation, std::span(sums).first(size), at_inputs_[t] + channel);
      convolution.take_back(t, at_inputs_);
    }
  }

  const cpu::Kernels& kernels_;
  const Model& model_;
  const ModelConfig& config_;
  const DeltaNetSpec& spec_;
  const PerVector<std::vector<float>>& vectors_;
  const MixerRecord& record_;
  RowsView at_inputs_;
  Rows states_;  // [tokens + 1] before each token, and after the last
  Rows errors_;  // [tokens, value_size] the value, less what the decayed state recalls for the key
  Rows reads_;   // [tokens, value_size] S'q
  std::vector<float> at_state_;
};

}  // namespace

void back_through_delta_net(cpu::Team& team, const Model& model, const MixerRecord& record, RowsView at_outputs,
                            RowsView at_inputs) {
  std::vector<DeltaNetPass> passes;
  passes.reserve(team.threads());
  while (passes.size() < team.threads()) passes.emplace_back(team.kernels(), model, record, at_inputs);
  team.run(model.config.specs[record.layer].delta_net().key_heads,
           [&](size_t key_head, size_t thread) { passes[thread].back_through_key_head(key_head, at_outputs); });
}

}  // namespace hotrow
