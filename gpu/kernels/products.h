#pragma once

#include "gpu/kernels/operands.h"

// A packed product is two kernels. The first sums rows, and does the part of the rotation that lies within a `chunk`
// of outputs. The second does the rest, across chunks, and finishes the outputs.
namespace hotrow::gpu {

// To fill the card, the rows are divided into parts. Their sums are added in order, so a run repeats exactly.
constexpr uint32_t most_row_parts = 32;
struct PartialSums {
  float* values;  // [parts, uses, length]
  uint32_t parts;
  uint32_t part_stride;

  HOTROW_SHARED float* at(uint32_t part, uint32_t use, uint32_t length) const {
    return values + size_t{part} * part_stride + size_t{use} * length;
  }
};

// For uses that share no rows. The grid is [strips of outputs, parts, uses].
constexpr uint32_t gather_strip = 512, gather_threads = 512;
constexpr uint32_t gather_rows = 2048;  // in a part, at most
struct GatherArgs {
  Uses uses;
  Input input;
  Selection selection;
  uint32_t chunk;
  uint32_t awaits_router;  // the choices may still be in the making when it starts
  uint32_t prefetch_rows;  // the hottest rows are fetched into L2 while the kernel before is still running
  PartialSums sums;
};

// For a batch: quantise, group the uses by expert, multiply.
constexpr uint32_t coefficient_rows = 32;
constexpr uint32_t gemm_step_groups = 4;
struct alignas(8) CoefficientGroup {
  int32_t words[coefficient_rows / 4];
  float scale;
  int32_t total;  // of the bytes
};
struct Coefficients {
  CoefficientGroup* groups;  // [uses, 2 planes, count]
  uint32_t count;            // a multiple of gemm_step_groups
  uint32_t merge;            // read both planes as one int8 weight where the card has both
};
// The grid is [groups / warps in a block, uses].
struct QuantizeArgs {
  Uses uses;
  Input input;
  Selection selection;
  Coefficients out;
};

// A block for each expert.
struct GroupUsesArgs {
  const ExpertChoice* choices;
  uint32_t uses;
  uint32_t tokens;
  uint32_t* counts;  // [experts]
  uint32_t* lists;   // [experts, tokens]
};

// gemm_int8 has the grid [tiles of outputs, tokens / gemm_uses, experts], and one part.
// sum_for_8_uses and sum_for_16_uses have [strips of outputs, parts * any number that share the uses out, experts].
constexpr uint32_t gemm_uses = 64;
constexpr uint32_t shared_strip = 256, shared_threads = 128;
struct GemmArgs {
  Uses uses;
  Coefficients coefficients;
  const uint32_t* counts;  // null without experts
  const uint32_t* lists;
  uint32_t tokens;
  uint32_t chunk;
  uint32_t prefetch_rows;
  PartialSums sums;
};

// The grid is [chunk / columns, tokens if the result goes to the residual, else uses]. A block is `teams` teams of
// whole warps, which take a token's uses in turn.
constexpr uint32_t finish_arrays = 4;
constexpr size_t finish_shared_bytes(size_t chunks, size_t columns, size_t teams) {
  return finish_arrays * chunks * columns * teams * sizeof(float);
}
struct FinishArgs {
  Uses uses;
  Input input;
  PartialSums sums;
  uint32_t skips_absent;   // experts; not set where the choices only weight a shared expert
  float* values;           // [uses, length] the output, unless there is a residual. It may hold the sums
  const float* host_sums;  // [uses, length] the CPU's share, fully rotated; or null
  // [blocks] the rotation's mixer is a Hartley transform, whose entry (i, j) is element i * j modulo blocks of this.
  const float* mixer_cycle;
  uint32_t blocks;  // the rotation's odd factor
  uint32_t chunk;
  uint32_t columns;  // a power of two
  uint32_t teams;
  float* residual;  // [tokens, length]; or null
  float residual_scale;
  float* energy;        // [tokens, energy_size] of the new residual
  uint32_t layer_norm;  // which needs the sum of the elements too
  unsigned long long* bytes_read;
};

}  // namespace hotrow::gpu
