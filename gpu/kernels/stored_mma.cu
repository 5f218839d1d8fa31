// Stored weights by several tokens, in int8 on tensor cores. Each weight is read once for up to 32 uses.
// The warps share the inputs out. Each decodes its own steps into its own shared memory, so they need no barriers.
#include "gpu/kernels/stored_fragments.h"

namespace hotrow::gpu {
namespace stored_mma {

constexpr uint32_t use_tiles = mma_uses / warp_quads, rows_at_once = warp_lanes / mma_groups;
using Sums = float[use_tiles][4];

// Where a lane's inputs start, in groups: those that it multiplies, and the two whose sums it holds.
struct TileInputs {
  uint32_t own;
  uint32_t summed[2];
};

template <uint32_t Tiles, bool TwoScales>
__device__ __forceinline__ void multiply_group(const MmaStep& step, uint32_t group, const InputGroup* inputs,
                                               const TileInputs (&tiles)[use_tiles], Sums& sums) {
  fragments::RowFragment rows;
  rows.load(step, 0, group);
  const auto scalings_at = [&](uint32_t start) { return *reinterpret_cast<const float4*>(&inputs[start].scale); };
#pragma unroll
  for (uint32_t tile = 0; tile < Tiles; ++tile) {
    rows.multiply<TwoScales>({reinterpret_cast<const uint2*>(inputs[tiles[tile].own].words)[quad_lane()],
                              {scalings_at(tiles[tile].summed[0]), scalings_at(tiles[tile].summed[1])}},
                             sums[tile]);
  }
}

template <uint32_t Tiles, bool TwoScales>
__device__ __forceinline__ void multiply_step(const MmaStep& step, uint32_t groups, const InputGroup* inputs,
                                              const TileInputs (&tiles)[use_tiles], Sums& sums) {
#pragma unroll(Tiles == 1 ? 4 : Tiles == 2 ? 2 : 1)
  for (uint32_t group = 0; group < groups; ++group)
    multiply_group<Tiles, TwoScales>(step, group, inputs + group, tiles, sums);
}

template <bool TwoScales>
__device__ __forceinline__ void multiply_step(const MmaStep& step, uint32_t groups, const InputGroup* inputs,
                                              const TileInputs (&tiles)[use_tiles], uint32_t uses, Sums& sums) {
  if (uses <= warp_quads) return multiply_step<1, TwoScales>(step, groups, inputs, tiles, sums);
  if (uses <= 2 * warp_quads) return multiply_step<2, TwoScales>(step, groups, inputs, tiles, sums);
  multiply_step<use_tiles, TwoScales>(step, groups, inputs, tiles, sums);
}

// Leaves this warp's sums in its step's levels, as floats: a column for each use.
__device__ __forceinline__ void sum_steps(const StoredPart& part, const PreparedInput& input, const UseList& list,
                                          uint32_t first_use, uint32_t uses, MmaStep& step) {
  const auto start_of = [&](uint32_t entry) {
    return list[first_use + min(entry, uses - 1)] / input.uses_per_row * input.count;
  };
  const uint32_t start = start_of(threadIdx.x % warp_lanes);
  TileInputs tiles[use_tiles];
#pragma unroll
  for (uint32_t tile = 0; tile < use_tiles; ++tile) {
    const auto of_use = [&](uint32_t use) { return __shfl_sync(all_lanes, start, tile * warp_quads + use); };
    tiles[tile] = {of_use(quad_index()), {of_use(2 * quad_lane()), of_use(2 * quad_lane() + 1)}};
  }
  const bool two_scales = fragments::has_two_scales(part.type);
  Sums sums = {};
  for (uint32_t first = threadIdx.x / warp_lanes * mma_groups; first < input.count;
       first += blockDim.x / warp_lanes * mma_groups) {
    fragments::decode_rows<mma_rows / rows_at_once, rows_at_once>(part, first, input.count, blockIdx.x * mma_rows,
                                                                  step);
    __syncwarp();
    const uint32_t groups = min(mma_groups, input.count - first);
    if (two_scales) {
      multiply_step<true>(step, groups, input.groups + first, tiles, uses, sums);
    } else {
      multiply_step<false>(step, groups, input.groups + first, tiles, uses, sums);
    }
    __syncwarp();
  }
#pragma unroll
  for (uint32_t i = 0; i < 4 * use_tiles; ++i) {
    const uint32_t use = i / 4 * warp_quads + 2 * quad_lane() + i % 2, row = quad_index() + i / 2 % 2 * 8;
    step.levels[row][use] = __float_as_int(sums[i / 4][i % 4]);
  }
}

}  // namespace stored_mma

extern "C" __global__ void __launch_bounds__(mma_threads, 2) gemm_stored_mma(StoredArgs args) {
  using namespace stored_mma;
  auto* steps = dynamic_shared<MmaStep>();
  const uint32_t expert = blockIdx.z / args.parts, first_row = blockIdx.x * mma_rows;
  const uint32_t warp = threadIdx.x / warp_lanes, warps = blockDim.x / warp_lanes;
  const StoredPart part = part_of_block(args);
  const uint32_t bytes = first_row < part.outputs ? min(mma_rows, part.outputs - first_row) * part.row_bytes : 0;
  if (args.counts == nullptr) prefetch_rows(part, first_row, bytes);
  wait_then_launch_dependents();
  if (bytes == 0) return;

  const UseList list(args.counts, args.lists, args.tokens, expert, args.heads);
  for (uint32_t first = blockIdx.y * mma_uses; first < list.size; first += gridDim.y * mma_uses) {
    const uint32_t uses = min(mma_uses, list.size - first);
    if (threadIdx.x == 0) atomicAdd(args.bytes_read, static_cast<unsigned long long>(bytes) * uses);
    if (is_float(part.type)) {
      fragments::multiply_floats(args, part, first_row, mma_rows, list, first, uses);
      continue;
    }
    sum_steps(part, args.input, list, first, uses, steps[warp]);
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < uses * mma_rows; i += blockDim.x) {
      float sum = 0;
      for (uint32_t other = 0; other < warps; ++other)
        sum += __int_as_float(steps[other].levels[i % mma_rows][i / mma_rows]);
      write_output(args, part, list[first + i / mma_rows], first_row + i % mma_rows, sum);
    }
    __syncthreads();
  }
}

}  // namespace hotrow::gpu
