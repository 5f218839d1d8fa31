#pragma once

#include "gpu/kernels/operands.h"
#include "gpu/kernels/recurrent.h"

// Gated DeltaNet (see DeltaNetSpec) in three steps: the convolution, the delta rule, and the gated norm.
namespace hotrow::gpu {

constexpr uint32_t delta_max_taps = 4;
constexpr uint32_t delta_max_key_size = 128;  // smaller heads are padded to it

// A warp convolves a slice: a head of queries or keys, or this many of the values.
constexpr uint32_t delta_slice = delta_max_key_size;
// A warp holds a strip of a head's state in registers: every row of this many columns.
constexpr uint32_t delta_strip = 8;
constexpr uint32_t delta_max_threads = 512;
constexpr uint32_t delta_staged_tokens = 16;  // that a block has in shared memory at a time

// convolve_delta_inputs has the grid [slices, 1 + tokens / warps / runs at once, runs at once]. The middle axis can be
// 1 if no run has as many as delta_max_taps tokens.
//
// apply_delta_rule has [strips / warps, value_heads, runs at once], and dynamic shared memory for delta_staged_tokens
// of its columns. If one block has all of a head's strips, it applies the gated norm too.
//
// gate_delta_outputs, which otherwise does that, has [value_heads, tokens / warps].
struct DeltaNetArgs {
  const float* inputs;  // [tokens, stride]
  uint32_t stride;
  uint32_t tokens;
  uint32_t key_heads;
  uint32_t value_heads;
  uint32_t key_size;
  uint32_t value_size;
  uint32_t taps;
  uint32_t tiled_heads;
  uint32_t channels;  // of the convolution. The gates follow them in an input
  uint32_t first_beta;
  uint32_t first_time_step;

  const float* convolution;  // [taps, channels]
  NeuronRule activation;     // after it
  float length_epsilon;
  const float* decay_rates;       // [value_heads]
  const float* time_step_biases;  // [value_heads]
  const float* norm_weights;      // [value_size]
  float norm_epsilon;
  uint32_t sigmoid_gate;  // in place of SiLU

  // Each is [value_heads, head_state_floats], then the last inputs as [taps - 1, channels].
  // A head's part is [strips, key_size, delta_strip].
  RecurrentStates states;
  uint32_t head_state_floats;

  float* queries_and_keys;  // [tokens, 2, key_heads, delta_max_key_size], between the first two steps
  float* out;               // [tokens, value_heads, value_size]; it holds the values between those steps
};

}  // namespace hotrow::gpu
