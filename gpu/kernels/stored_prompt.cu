// Stored weights by a prompt's many tokens, in int8 on tensor cores. A block unpacks its rows and loads its uses into
// shared memory, a step of inputs at a time, and each warp multiplies a square of them.
#include "gpu/kernels/stored_fragments.h"

namespace hotrow::gpu {
namespace stored_prompt {

constexpr uint32_t step_groups = block_threads / wide_uses, square = 32;
constexpr uint32_t row_tiles = square / mma_rows, use_tiles = square / warp_quads;
static_assert(wide_rows * wide_uses == square * square * block_threads / warp_lanes);
using Sums = float[row_tiles][use_tiles][4];

struct Step {
  MmaOperand<wide_rows, step_groups> rows;
  MmaOperand<wide_uses, step_groups> uses;
};

// Warps with the same uses are neighbours, so that those of a part-filled tile are spread over the schedulers.
__device__ __forceinline__ uint32_t warps_row() { return threadIdx.x / warp_lanes % (wide_rows / square) * square; }
__device__ __forceinline__ uint32_t warps_use() { return threadIdx.x / warp_lanes / (wide_rows / square) * square; }

__device__ __forceinline__ void load_input(const InputGroup& input, Step& step) {
  const uint32_t entry = threadIdx.x / step_groups, group = threadIdx.x % step_groups;
  const auto* words = reinterpret_cast<const int4*>(input.words);
  auto* to = reinterpret_cast<int4*>(&step.uses.levels[entry][8 * group]);
  to[0] = words[0];
  to[1] = words[1];
  *reinterpret_cast<float4*>(step.uses.scalings[group][entry]) = *reinterpret_cast<const float4*>(&input.scale);
}

__device__ __forceinline__ void prefetch_step(const StoredPart& part, uint32_t first_row, uint32_t group,
                                              uint32_t groups) {
  const size_t row = first_row + threadIdx.x;
  if (threadIdx.x < wide_rows && row < part.outputs)
    prefetch_line(part.rows + row * part.row_bytes + group * (part.row_bytes / groups));
}

template <bool TwoScales>
__device__ __forceinline__ void multiply_step(const Step& step, uint32_t groups, Sums& sums) {
#pragma unroll 1
  for (uint32_t group = 0; group < groups; ++group) {
    fragments::RowFragment rows[row_tiles];
#pragma unroll
    for (uint32_t r = 0; r < row_tiles; ++r) rows[r].load(step.rows, warps_row() + r * mma_rows, group);
#pragma unroll
    for (uint32_t u = 0; u < use_tiles; ++u) {
      const uint32_t first = warps_use() + u * warp_quads;
      const auto* scalings = reinterpret_cast<const float4*>(step.uses.scalings[group][first + 2 * quad_lane()]);
      const fragments::UseFragment uses{
          reinterpret_cast<const uint2*>(&step.uses.levels[first + quad_index()][8 * group])[quad_lane()],
          {scalings[0], scalings[1]}};
#pragma unroll
      for (uint32_t r = 0; r < row_tiles; ++r) rows[r].multiply<TwoScales>(uses, sums[r][u]);
    }
  }
}

// Uses past the end repeat the last.
__device__ __forceinline__ void multiply_tile(const StoredArgs& args, const StoredPart& part, const UseList& list,
                                              uint32_t first_use, uint32_t uses, Step& step) {
  const uint32_t first_row = blockIdx.y * wide_rows, count = args.input.count;
  const uint32_t first_input =
      list[first_use + min(threadIdx.x / step_groups, uses - 1)] / args.input.uses_per_row * count;
  const bool two_scales = fragments::has_two_scales(part.type);
  Sums sums = {};
  for (uint32_t first = 0; first < count; first += step_groups) {
    __syncthreads();
    load_input(args.input.groups[first_input + min(first + threadIdx.x % step_groups, count - 1)], step);
    fragments::decode_rows<wide_rows / wide_uses, wide_uses>(part, first, count, first_row, step.rows);
    prefetch_step(part, first_row, min(first + 3 * step_groups, count - 1), count);
    __syncthreads();
    if (warps_use() >= uses) continue;
    if (two_scales) {
      multiply_step<true>(step, min(step_groups, count - first), sums);
    } else {
      multiply_step<false>(step, min(step_groups, count - first), sums);
    }
  }
#pragma unroll
  for (uint32_t column = 0; column < 2 * use_tiles; ++column) {
    const uint32_t entry = warps_use() + column / 2 * warp_quads + 2 * quad_lane() + column % 2;
    if (entry >= uses) continue;
    const uint32_t use = list[first_use + entry];
#pragma unroll
    for (uint32_t r = 0; r < 2 * row_tiles; ++r) {
      write_output(args, part, use, first_row + warps_row() + 8 * r + quad_index(),
                   sums[r / 2][column / 2][r % 2 * 2 + column % 2]);
    }
  }
}

}  // namespace stored_prompt

extern "C" __global__ void __launch_bounds__(block_threads, 2) gemm_stored_prompt(StoredArgs args) {
  __shared__ stored_prompt::Step step;
  __shared__ StoredPart part;  // the sums need its registers
  const uint32_t expert = blockIdx.z / args.parts, first_row = blockIdx.y * wide_rows;
  if (threadIdx.x == 0) part = part_of_block(args);
  __syncthreads();
  if (first_row >= part.outputs) return;
  const UseList list(args.counts, args.lists, args.tokens, expert, args.heads);
  for (uint32_t first = blockIdx.x * wide_uses; first < list.size; first += gridDim.x * wide_uses) {
    const uint32_t uses = min(wide_uses, list.size - first);
    const unsigned long long rows = min(wide_rows, part.outputs - first_row);
    if (threadIdx.x == 0) atomicAdd(args.bytes_read, rows * part.row_bytes * uses);
    if (is_float(part.type)) {
      fragments::multiply_floats(args, part, first_row, wide_rows, list, first, uses);
    } else {
      stored_prompt::multiply_tile(args, part, list, first, uses, step);
    }
  }
}

}  // namespace hotrow::gpu
