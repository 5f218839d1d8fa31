#include "scheduler/packing/gradient/convolution_gradient.h"

#include <algorithm>
#include <array>

namespace hotrow {

ConvolutionPass::ConvolutionPass(const Model& model, size_t layer, size_t first, size_t count)
    : spec_(model.config.specs[layer].convolution()),
      vectors_(model.layers[layer].vectors),
      first_(first),
      count_(count) {}

const float* ConvolutionPass::weights_at(size_t age) const {
  return &vectors_[Vector::convolution][(spec_.taps - 1 - age) * spec_.channels + first_];
}

void ConvolutionPass::sum(RowsView inputs, size_t t, float* sums) const {
  std::fill_n(sums, count_, 0.F);
  if (spec_.has_bias) std::copy_n(&vectors_[Vector::convolution_bias][first_], count_, sums);
  for (size_t age = 0; age < std::min(spec_.taps, t + 1); ++age) {
    const float *weight = weights_at(age), *input = inputs[t - age] + first_;
    for (size_t i = 0; i < count_; ++i) sums[i] += weight[i] * input[i];
  }
}

void ConvolutionPass::take_back(size_t t, RowsView gradient) const {
  std::array<float, max_channels> at_sums;
  std::copy_n(gradient[t] + first_, count_, at_sums.begin());
  std::fill_n(gradient[t] + first_, count_, 0.F);
  for (size_t age = 0; age < std::min(spec_.taps, t + 1); ++age) {
    const float* weight = weights_at(age);
    float* out = gradient[t - age] + first_;
    for (size_t i = 0; i < count_; ++i) out[i] += weight[i] * at_sums[i];
  }
}

// By central differences, which serve every activation.
void back_through_activation(const cpu::Kernels& kernels, Activation activation, std::span<const float> sums,
                             float* gradient) {
  constexpr float step = 1.F / 256;
  std::array<float, max_head_size> above, below;
  for (size_t i = 0; i < sums.size(); ++i) {
    above[i] = sums[i] + step;
    below[i] = sums[i] - step;
  }
  for (float* values : {above.data(), below.data()}) {
    kernels.activate({.activation = activation, .gated = false}, values, nullptr, sums.size());
  }
  for (size_t i = 0; i < sums.size(); ++i) gradient[i] *= (above[i] - below[i]) / (2 * step);
}

void back_through_short_convolution(cpu::Team& team, const Model& model, const MixerRecord& record, RowsView at_outputs,
                                    RowsView at_inputs) {
  constexpr size_t block = ConvolutionPass::max_channels;
  const size_t b = 0, c = model.config.specs[record.layer].convolution().channels, x = 2 * c;
  team.run(divide_up(c, block), [&](size_t task, size_t /*thread*/) {
    const size_t first = task * block, end = std::min(c, first + block);
    const ConvolutionPass pass(model, record.layer, first, end - first);
    for (size_t t = 0; t < record.tokens; ++t) {
      for (size_t i = first; i < end; ++i) {
        at_inputs[t][c + i] = at_outputs[t][i] * record.prepared[t][x + i];
        at_inputs[t][x + i] = at_outputs[t][i] * record.projected[t][c + i];
      }
      pass.take_back(t, at_inputs.from_column(x));
    }
    for (size_t t = 0; t < record.tokens; ++t) {
      for (size_t i = first; i < end; ++i) {
        at_inputs[t][b + i] = at_inputs[t][x + i] * record.projected[t][x + i];
        at_inputs[t][x + i] *= record.projected[t][b + i];
      }
    }
  });
}

}  // namespace hotrow
