// Stored weights by several tokens, in int8 on tensor cores. Each weight is read once for up to 32 uses.
// The warps share the inputs out. Each decodes its own steps into its own shared memory, so they need no barriers.
#include "gpu/kernels/blocks.h"
#include "gpu/kernels/mma.h"
#include "gpu/kernels/stored_parts.h"

namespace hotrow::gpu {
namespace stored_mma {

constexpr uint32_t use_tiles = mma_uses / warp_quads, rows_at_once = warp_lanes / mma_groups;
using Sums = float[use_tiles][4];

// Rows and groups past the end repeat the last.
__device__ __forceinline__ void decode_step(const StoredPart& part, uint32_t first_group, uint32_t groups,
                                            MmaStep& step) {
  const uint32_t group = threadIdx.x % mma_groups, first_row = threadIdx.x % warp_lanes / mma_groups;
  blocks::Group decoded[mma_rows / rows_at_once];
  blocks::visit_type(part.type, [&](auto tag) {
#pragma unroll
    for (uint32_t i = 0; i < mma_rows / rows_at_once; ++i) {
      const size_t row = min(blockIdx.x * mma_rows + first_row + i * rows_at_once, part.outputs - 1);
      decoded[i] = blocks::read_group<decltype(tag)::type>(part.rows + row * part.row_bytes,
                                                           min(first_group + group, groups - 1));
    }
  });
#pragma unroll
  for (uint32_t i = 0; i < mma_rows / rows_at_once; ++i) {
    const uint32_t row = first_row + i * rows_at_once;
    const int* levels = decoded[i].levels;
    auto* to = reinterpret_cast<int4*>(&step.levels[row][8 * group]);
    to[0] = make_int4(levels[0], levels[1], levels[2], levels[3]);
    to[1] = make_int4(levels[4], levels[5], levels[6], levels[7]);
    *reinterpret_cast<float4*>(step.scalings[group][row]) =
        make_float4(decoded[i].scales[0], decoded[i].scales[1], decoded[i].shifts[0], decoded[i].shifts[1]);
  }
}

// Where a lane's inputs start, in groups: those that it multiplies, and the two whose sums it holds.
struct TileInputs {
  uint32_t own;
  uint32_t summed[2];
};

// A lane has words 2t and 2t + 1 of a group, so the first two lanes of a quad have its first half.
template <uint32_t Tiles, bool TwoScales>
__device__ __forceinline__ void multiply_group(const MmaStep& step, uint32_t group, const InputGroup* inputs,
                                               const TileInputs (&tiles)[use_tiles], Sums& sums) {
  uint2 rows[2];
  float4 scalings[2];
#pragma unroll
  for (uint32_t r = 0; r < 2; ++r) {
    rows[r] = reinterpret_cast<const uint2*>(&step.levels[quad_index() + 8 * r][8 * group])[quad_lane()];
    scalings[r] = *reinterpret_cast<const float4*>(step.scalings[group][quad_index() + 8 * r]);
  }
#pragma unroll
  for (uint32_t tile = 0; tile < Tiles; ++tile) {
    const uint2 x = reinterpret_cast<const uint2*>(inputs[tiles[tile].own].words)[quad_lane()], none = make_uint2(0, 0);
    int first[4] = {float_sum_start, float_sum_start, float_sum_start, float_sum_start};
    int second[4] = {float_sum_start, float_sum_start, float_sum_start, float_sum_start};
    mma_int8({rows[0].x, rows[1].x, rows[0].y, rows[1].y}, !TwoScales || quad_lane() < 2 ? x : none, first);
    if constexpr (TwoScales) mma_int8({rows[0].x, rows[1].x, rows[0].y, rows[1].y}, quad_lane() < 2 ? none : x, second);
#pragma unroll
    for (uint32_t c = 0; c < 2; ++c) {
      const float4 input = *reinterpret_cast<const float4*>(&inputs[tiles[tile].summed[c]].scale);
#pragma unroll
      for (uint32_t r = 0; r < 2; ++r) {
        float product = float_of_sum(first[2 * r + c]) * scalings[r].x;
        if constexpr (TwoScales) product += float_of_sum(second[2 * r + c]) * scalings[r].y;
        float& sum = sums[tile][2 * r + c];
        sum = fmaf(product, input.x, sum);
        sum = TwoScales ? fmaf(scalings[r].w, input.z, fmaf(scalings[r].z, input.y, sum))
                        : fmaf(scalings[r].z, input.w, sum);
      }
    }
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
  bool two_scales = false;
  blocks::visit_type(part.type, [&](auto tag) {
    constexpr BlockFormat format = format_of(decltype(tag)::type);
    two_scales = format.group < group_inputs;
  });
  Sums sums = {};
  for (uint32_t first = threadIdx.x / warp_lanes * mma_groups; first < input.count;
       first += blockDim.x / warp_lanes * mma_groups) {
    decode_step(part, first, input.count, step);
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

// A part of floats beside quantised ones is small, so a warp just takes a use at a time.
__device__ __forceinline__ void multiply_floats(const StoredArgs& args, const StoredPart& part, uint32_t use) {
  for (uint32_t first = blockIdx.x * mma_rows; first < min(part.outputs, (blockIdx.x + 1) * mma_rows); first += 4) {
    float sums[4];
    blocks::dot_rows(part, first, args.input, use / args.input.uses_per_row, sums);
    write_warp_outputs(args, part, use, first, sums);
  }
}

}  // namespace stored_mma

extern "C" __global__ void __launch_bounds__(mma_threads, 2) gemm_stored_mma(StoredArgs args) {
  using namespace stored_mma;
  auto* steps = dynamic_shared<MmaStep>();
  const uint32_t expert = blockIdx.z / args.parts, first_row = blockIdx.x * mma_rows;
  const uint32_t warp = threadIdx.x / warp_lanes, warps = blockDim.x / warp_lanes;
  const StoredPart part = args.views[expert].parts[blockIdx.z % args.parts];
  const uint32_t bytes = first_row < part.outputs ? min(mma_rows, part.outputs - first_row) * part.row_bytes : 0;
  if (args.counts == nullptr) prefetch_rows(part, first_row, bytes);
  wait_then_launch_dependents();
  if (bytes == 0) return;

  const UseList list(args.counts, args.lists, args.tokens, expert, args.heads);
  for (uint32_t first = blockIdx.y * mma_uses; first < list.size; first += gridDim.y * mma_uses) {
    const uint32_t uses = min(mma_uses, list.size - first);
    if (threadIdx.x == 0) atomicAdd(args.bytes_read, static_cast<unsigned long long>(bytes) * uses);
    if (is_float(part.type)) {
      for (uint32_t entry = warp; entry < uses; entry += warps) multiply_floats(args, part, list[first + entry]);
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
