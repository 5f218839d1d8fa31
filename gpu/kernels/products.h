#pragma once

#include "gpu/kernels/operands.h"

// A packed product is two kernels. The first sums rows, and does the part of the rotation that lies within a `chunk`
// of outputs. The second does the rest, across chunks, and finishes the outputs.
namespace hotrow::gpu {

// For one token. The grid is [strips of outputs, parts of the rows, uses].
constexpr uint32_t gather_strip = 512;
constexpr uint32_t gather_rows = 1024;  // in a part, at most
// Parts add up in fixed point: unlike floats, integers give the same total in any order.
constexpr float fixed_point_one = 0x1p32F;
struct GatherArgs {
  Uses uses;
  Input input;
  Selection selection;
  uint32_t chunk;
  uint32_t prefetch_rows;    // the hottest rows are fetched into L2 while the kernel before is still running
  unsigned long long* sums;  // [uses, length], zero beforehand
};

// For a batch: quantise, group the uses by expert, multiply.
constexpr uint32_t coefficient_rows = 32;
struct CoefficientGroup {
  int32_t words[coefficient_rows / 4];
  float scale;
};
struct Coefficients {
  CoefficientGroup* groups;  // [uses, 2 planes, count]
  uint32_t count;            // even
  uint32_t merge;            // read both planes as one int8 weight where the card has both
};
// The grid is [groups / 32, uses], and a block is one warp.
struct QuantizeArgs {
  Uses uses;
  Input input;
  Selection selection;
  Coefficients out;
};

// A block of one warp for each expert.
struct GroupUsesArgs {
  const ExpertChoice* choices;
  uint32_t uses;
  uint32_t tokens;
  uint32_t* counts;  // [experts]
  uint32_t* lists;   // [experts, tokens]
};

// The grid is [tiles of outputs, tokens / gemm_uses, experts].
constexpr uint32_t gemm_uses = 64;
struct GemmArgs {
  Uses uses;
  Coefficients coefficients;
  const uint32_t* counts;  // null without experts
  const uint32_t* lists;
  uint32_t tokens;
  uint32_t chunk;
  float* sums;  // [uses, length]
};

// The grid is [chunk / finish_columns, tokens if the result goes to the residual, else uses].
constexpr uint32_t finish_columns = 8;
constexpr uint32_t finish_threads = 512;  // at most
constexpr size_t finish_shared_bytes(size_t length, size_t chunk) {
  return 2 * length / chunk * finish_columns * sizeof(float);
}
struct FinishArgs {
  Uses uses;
  Input input;
  unsigned long long* fixed_sums;  // from a gather, and zeroed again; or null
  float* values;                   // [uses, length] else the sums; also the output, unless there is a residual
  const float* host_sums;          // [uses, length] the CPU's share, fully rotated; or null
  const float* mixer;
  uint32_t blocks;  // the rotation's odd factor
  uint32_t chunk;
  float* residual;  // [tokens, length]; or null
  float residual_scale;
  float* energy;        // [tokens, energy_size] of the new residual
  uint32_t layer_norm;  // which needs the sum of the elements too
  unsigned long long* bytes_read;
};

}  // namespace hotrow::gpu
