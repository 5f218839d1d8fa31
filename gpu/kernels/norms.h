#pragma once

#include "gpu/kernels/operands.h"

namespace hotrow::gpu {

// Each token's `count` runs of `size` floats, such as its heads: to = norm(from) + addend.
struct NormedRuns {
  const float* from;  // [tokens, from_stride]
  uint32_t from_stride;
  float* to;  // [tokens, to_stride]; may be `from`
  uint32_t to_stride;
  uint32_t count;
  uint32_t size;
  Norm norm;            // with no weight, the runs are only copied
  const float* addend;  // like `to`; or null
};

// The grid is [queries.count + keys.count, tokens]. A key's block first does the value with its number, if there is
// one, so that values may come from the keys.
struct NormArgs {
  NormedRuns queries;
  NormedRuns keys;
  NormedRuns values;
  float limit;  // clamps the results; 0 for none
};

}  // namespace hotrow::gpu
