#pragma once

#include "gpu/kernels/operands.h"
#include "gpu/kernels/recurrent.h"

// Mamba-2 (see MambaSpec) in three steps: the convolution (convolution.h), the scan, and the gated norm.
namespace hotrow::gpu {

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
