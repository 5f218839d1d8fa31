#pragma once

#include "gpu/kernels/operands.h"

// A residual of several streams (see StreamSpec), and what n-grams add to it (see NgramSpec).
//
// Products know nothing of streams. They read the streams' mix, and add to a `branch` that starts at zero, as they
// would to a plain residual. The next norm of the streams first adds that branch to each.
namespace hotrow::gpu {

struct Streams {
  float* values;  // [tokens, stride], each starting with [count, width]
  uint32_t stride;
  uint32_t count;
  uint32_t width;
};

// The grid is [streams, tokens].
struct NormalizeStreamsArgs {
  Streams streams;
  const float* branch;  // [tokens, branch_stride]; null if the streams have it already
  uint32_t branch_stride;
  const float* injections;  // [tokens, injection_stride] for each stream, before the sigmoid
  uint32_t injection_stride;
  Norm norm;      // [count, width]; with no weight, nothing is written but the streams
  float* normed;  // [tokens, count, width]
  float* energy;  // [tokens, energy_size] of all the streams; or null
};

// The grid is [width / block_threads, tokens].
struct MixStreamsArgs {
  const float* normed;  // [tokens, count, width]
  const float* gates;   // likewise, before the sigmoid
  uint32_t count;
  uint32_t width;
  float* mixed;   // [tokens, stride]
  float* branch;  // likewise; it is set to zero
  uint32_t stride;
};

// Adds the gated value to each stream, and leaves its norm in the place of the stream's key, for the convolution.
// The grid is [streams, tokens].
struct GateNgramsArgs {
  Streams streams;
  const float* normed;    // [tokens, count, width]
  float* keys_and_value;  // [tokens, count + 1, width]
  Norm key_norm;          // both are [count, width]
  Norm gated_norm;
};

}  // namespace hotrow::gpu
