#pragma once

#include "gpu/kernels/operands.h"
#include "gpu/kernels/recurrent.h"

// A causal depthwise convolution (see ConvolutionSpec): that of Mamba-2, of LFM2, and of n-grams.
namespace hotrow::gpu {

// out = gate * activation(bias + convolution(input * factor)), for each channel. What is null is left out.
// The grid is [channels / block_threads, the longest run / convolved_tokens, runs at once].
constexpr uint32_t convolved_tokens = 16;  // by one thread; no fewer than any convolution's taps
struct ConvolutionArgs {
  const float* inputs;  // these three are [tokens, stride]
  const float* factors;
  const float* gates;
  uint32_t stride;
  uint32_t channels;
  uint32_t taps;
  const float* weights;  // [taps, channels]
  const float* bias;
  uint32_t activates;
  NeuronRule activation;
  RecurrentStates states;
  uint32_t history_at;  // in a state: the last inputs, as [taps - 1, channels]
  float* out;           // [tokens, out_stride]
  uint32_t out_stride;
  uint32_t adds;  // to what `out` holds
};

}  // namespace hotrow::gpu
