#pragma once

#include "gpu/kernels/operands.h"
#include "gpu/kernels/recurrent.h"

// Mamba-2 (see MambaSpec) in three steps: the convolution, the scan, and the gated norm. The first alone is also the
// short convolution of LFM2.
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
  float* out;           // [tokens, channels]
};

// A warp holds a strip of a head's state in registers: every row of this many columns.
constexpr uint32_t mamba_strip = 8, mamba_max_state_size = 128, scan_threads = 128;

// scan_states has the grid [strips / warps, heads, runs at once]. gate_mamba_outputs has [groups, tokens].
struct MambaArgs {
  const float* inputs;  // [tokens, stride], starting with the gates
  uint32_t stride;
  uint32_t first_time_step;
  const float* convolved;  // [tokens, channels]: x, B and C
  uint32_t channels;
  uint32_t heads;
  uint32_t head_size;
  uint32_t groups;
  uint32_t state_size;
  float least_time_step;
  float most_time_step;
  const float* time_step_biases;  // these three are [heads]
  const float* decay_rates;
  const float* skips;
  Norm norm;               // [heads * head_size]
  RecurrentStates states;  // a head's part is [strips, state_size, mamba_strip]
  uint32_t head_state_floats;
  float* out;  // [tokens, heads, head_size]
};

}  // namespace hotrow::gpu
