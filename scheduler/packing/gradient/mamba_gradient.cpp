#include "scheduler/packing/gradient/mamba_gradient.h"

#include <algorithm>
#include <cmath>

#include "scheduler/packing/gradient/convolution_gradient.h"

namespace hotrow {
namespace {

// One group's heads. It takes the scan as a kind of attention, which needs no states:
//
//   y[t] = skip * x[t] + the sum over s <= t of (C[t] . B[s]) * (the decay from s to t) * time_step[s] * x[s]
class MambaPass {
 public:
  MambaPass(const cpu::Kernels& kernels, const Model& model, const MixerRecord& record, size_t group)
      : kernels_(kernels),
        model_(model),
        spec_(model.config.specs[record.layer].mamba()),
        vectors_(model.layers[record.layer].vectors),
        record_(record),
        group_(group),
        scores_(record.tokens, record.tokens),
        at_scores_(record.tokens, record.tokens),
        scanned_(record.tokens, spec_.group_size()),
        time_steps_(record.tokens),
        decays_(record.tokens) {}

  // To the gates and time steps, and to x, B and C as the scan takes them.
  void take_back(RowsView at_outputs, RowsView at_inputs) {
    const size_t heads = spec_.heads / spec_.groups, b = spec_.b_of(group_), c = spec_.c_of(group_);
    const RowsView inputs = record_.prepared, at_scanned = at_outputs.from_column(group_ * spec_.group_size());
    for (size_t t = 0; t < record_.tokens; ++t) {
      for (size_t s = 0; s <= t; ++s) scores_[t][s] = dot_product(inputs[t] + c, inputs[s] + b, spec_.state_size);
    }
    for (size_t i = 0; i < heads; ++i) scan(group_ * heads + i, RowsView(scanned_).from_column(i * spec_.head_size));
    for (size_t t = 0; t < record_.tokens; ++t) back_through_gate(t, at_scanned[t], at_inputs[t]);
    for (size_t i = 0; i < heads; ++i) {
      back_through_scan(group_ * heads + i, at_scanned.from_column(i * spec_.head_size), at_inputs);
    }
    for (size_t t = 0; t < record_.tokens; ++t) {
      for (size_t s = 0; s <= t; ++s) {
        kernels_.add_scaled(at_inputs[t] + c, inputs[s] + b, at_scores_[t][s], spec_.state_size);
        kernels_.add_scaled(at_inputs[s] + b, inputs[t] + c, at_scores_[t][s], spec_.state_size);
      }
    }
  }

 private:
  float biased_step(size_t head, size_t t) const {
    return record_.projected[t][spec_.first_time_step() + head] + vectors_[Vector::time_step_bias][head];
  }

  // Calls action(t, s, the decay from s to t) for each s that t still remembers, from t downwards.
  template <class Action>
  void for_each_pair(size_t head, Action action) {
    constexpr float forgotten = 1e-7F;
    for (size_t t = 0; t < record_.tokens; ++t) {
      time_steps_[t] = spec_.time_step(biased_step(head, t));
      decays_[t] = decay_over(time_steps_[t], vectors_[Vector::decay_rate][head]);
      float kept = 1;
      for (size_t s = t + 1; s-- > 0 && kept > forgotten; kept *= decays_[s]) action(t, s, kept);
    }
  }

  void scan(size_t head, RowsView y) {
    const RowsView x = record_.prepared.from_column(spec_.x_of(head));
    for_each_pair(head, [&](size_t t, size_t s, float kept) {
      const float skip = s == t ? vectors_[Vector::skip][head] : 0;
      kernels_.add_scaled(y[t], x[s], scores_[t][s] * kept * time_steps_[s] + skip, spec_.head_size);
    });
  }

  // Turns `gradient` from that at the group's outputs into that at its y.
  void back_through_gate(size_t t, float* gradient, float* at_inputs) const {
    const size_t size = spec_.group_size(), first = group_ * size;
    const float *gates = record_.projected[t] + first, *y = scanned_[t];
    std::vector<float> gated(gates, gates + size);
    kernels_.activate({.activation = Activation::silu}, gated.data(), y, size);
    back_through_norm({&vectors_[Vector::state_norm][first], nullptr, size, model_.config.norm_epsilon}, gated.data(),
                      gradient);
    for (size_t i = 0; i < size; ++i) {
      at_inputs[first + i] = gradient[i] * y[i] * silu_slope(gates[i]);
      gradient[i] *= gates[i] * RouterRule::logistic(gates[i]);
    }
  }

  void back_through_scan(size_t head, RowsView at_y, RowsView at_inputs) {
    const RowsView x = record_.prepared.from_column(spec_.x_of(head)), at_x = at_inputs.from_column(spec_.x_of(head));
    // A token's decay counts in each pair that spans it, so its gradient is a running sum of `at_spans`.
    std::vector<double> at_steps(record_.tokens), at_spans(record_.tokens);
    for_each_pair(head, [&](size_t t, size_t s, float kept) {
      const float skip = s == t ? vectors_[Vector::skip][head] : 0, share = scores_[t][s] * kept;
      const float agreement = dot_product(at_y[t], x[s], spec_.head_size);
      kernels_.add_scaled(at_x[s], at_y[t], share * time_steps_[s] + skip, spec_.head_size);
      at_scores_[t][s] += agreement * kept * time_steps_[s];
      at_steps[s] += agreement * share;
      at_spans[t] += agreement * share * time_steps_[s];
      at_spans[s] -= agreement * share * time_steps_[s];
    });
    double at_log_decay = 0;
    for (size_t t = record_.tokens; t-- > 0;) {
      at_log_decay += at_spans[t];
      const float biased = biased_step(head, t);
      const float slope = time_steps_[t] == softplus(biased) ? RouterRule::logistic(biased) : 0;  // 0 at a limit
      at_inputs[t][spec_.first_time_step() + head] =
          static_cast<float>(at_steps[t] + at_log_decay * vectors_[Vector::decay_rate][head]) * slope;
    }
  }

  const cpu::Kernels& kernels_;
  const Model& model_;
  const MambaSpec& spec_;
  const PerVector<std::vector<float>>& vectors_;
  const MixerRecord& record_;
  size_t group_;
  Rows scores_;                             // [tokens, tokens] C[t] . B[s]
  Rows at_scores_;                          // summed over the heads
  Rows scanned_;                            // [tokens, group_size] y
  std::vector<float> time_steps_, decays_;  // [tokens] of the current head
};

}  // namespace

void back_through_mamba(cpu::Team& team, const Model& model, const MixerRecord& record, RowsView at_outputs,
                        RowsView at_inputs) {
  const MambaSpec& spec = model.config.specs[record.layer].mamba();
  team.run(spec.groups, [&](size_t group, size_t /*thread*/) {
    MambaPass(team.kernels(), model, record, group).take_back(at_outputs, at_inputs);
  });
  constexpr size_t block = ConvolutionPass::max_channels;
  const size_t channels = spec.convolution().channels;
  const RowsView inputs = record.projected.from_column(spec.x_of(0)), gradient = at_inputs.from_column(spec.x_of(0));
  team.run(divide_up(channels, block), [&](size_t task, size_t /*thread*/) {
    const size_t first = task * block, count = std::min(block, channels - first);
    const ConvolutionPass convolution(model, record.layer, first, count);
    std::vector<float> sums(count);
    for (size_t t = 0; t < record.tokens; ++t) {
      convolution.sum(inputs, t, sums.data());
      back_through_activation(team.kernels(), spec.activation, sums, gradient[t] + first);
      convolution.take_back(t, gradient);
    }
  });
}

}  // namespace hotrow
