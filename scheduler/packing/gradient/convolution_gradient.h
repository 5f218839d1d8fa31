#pragma once

#include "scheduler/packing/gradient/attention_gradient.h"

namespace hotrow {

// A run of the channels of a layer's convolution, over a passage. In all its rows, column 0 is channel 0.
class ConvolutionPass {
 public:
  static constexpr size_t max_channels = max_head_size;

  ConvolutionPass(const Model& model, size_t layer, size_t first, size_t count);

  // Writes the run's sums for token `t`.
  void sum(RowsView inputs, size_t t, float* sums) const;
  // Turns row `t` of `gradient` from that at the sums into that at the inputs, and adds to the rows before it. So call
  // it for the tokens in order.
  void take_back(size_t t, RowsView gradient) const;

 private:
  const float* weights_at(size_t age) const;

  ConvolutionSpec spec_;
  const PerVector<std::vector<float>>& vectors_;
  size_t first_, count_;
};

// Turns the gradient at activation(sums) into that at the sums, of which there are at most max_head_size.
void back_through_activation(const cpu::Kernels& kernels, Activation activation, std::span<const float> sums,
                             float* gradient);

// Writes to `at_inputs` the gradient at the input of a ShortConvolutionSpec. `at_outputs` is that at its output.
void back_through_short_convolution(cpu::Team& team, const Model& model, const MixerRecord& record, RowsView at_outputs,
                                    RowsView at_inputs);

}  // namespace hotrow
