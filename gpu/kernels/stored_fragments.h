#pragma once

#include "gpu/kernels/blocks.h"
#include "gpu/kernels/mma.h"
#include "gpu/kernels/stored_parts.h"

// Stored weights on tensor cores. Their levels are multiplied as they are, a group of 32 inputs at a time, and each
// group's sums then take its scales.
namespace hotrow::gpu::fragments {

// Each thread decodes one group of `Count` rows, `Stride` apart. Rows and groups past the end repeat the last.
template <uint32_t Count, uint32_t Stride, uint32_t Rows, uint32_t Groups>
__device__ __forceinline__ void decode_rows(const StoredPart& part, uint32_t first_group, uint32_t groups,
                                            uint32_t first_row, MmaOperand<Rows, Groups>& out) {
  static_assert(Count * Stride == Rows);
  const uint32_t group = threadIdx.x % Groups, own_row = threadIdx.x / Groups % Stride;
  blocks::Group decoded[Count];
  blocks::visit_type(part.type, [&](auto tag) {
#pragma unroll
    for (uint32_t i = 0; i < Count; ++i) {
      const size_t row = min(first_row + own_row + i * Stride, part.outputs - 1);
      decoded[i] = blocks::read_group<decltype(tag)::type>(part.rows + row * part.row_bytes,
                                                           min(first_group + group, groups - 1));
    }
  });
#pragma unroll
  for (uint32_t i = 0; i < Count; ++i) {
    const uint32_t row = own_row + i * Stride;
    const int* levels = decoded[i].levels;
    auto* to = reinterpret_cast<int4*>(&out.levels[row][8 * group]);
    to[0] = make_int4(levels[0], levels[1], levels[2], levels[3]);
    to[1] = make_int4(levels[4], levels[5], levels[6], levels[7]);
    *reinterpret_cast<float4*>(out.scalings[group][row]) =
        make_float4(decoded[i].scales[0], decoded[i].scales[1], decoded[i].shifts[0], decoded[i].shifts[1]);
  }
}

__device__ __forceinline__ bool has_two_scales(WeightType type) {
  bool two_scales = false;
  blocks::visit_type(type, [&](auto tag) {
    constexpr BlockFormat format = format_of(decltype(tag)::type);
    two_scales = format.group < group_inputs;
  });
  return two_scales;
}

// A lane's part of one group of 8 uses. It has words 2t and 2t + 1, so the first two lanes of a quad have the first
// half.
struct UseFragment {
  uint2 words;
  float4 scalings[2];  // of the two uses whose sums it holds, as in an InputGroup
};

// The same of 16 rows.
struct RowFragment {
  uint2 words[2];
  float4 scalings[2];

  template <uint32_t Rows, uint32_t Groups>
  __device__ __forceinline__ void load(const MmaOperand<Rows, Groups>& from, uint32_t first_row, uint32_t group) {
#pragma unroll
    for (uint32_t r = 0; r < 2; ++r) {
      const uint32_t row = first_row + quad_index() + 8 * r;
      words[r] = reinterpret_cast<const uint2*>(&from.levels[row][8 * group])[quad_lane()];
      scalings[r] = *reinterpret_cast<const float4*>(from.scalings[group][row]);
    }
  }

  template <bool TwoScales>
  __device__ __forceinline__ void multiply(const UseFragment& uses, float (&sums)[4]) const {
    const uint32_t levels[4] = {words[0].x, words[1].x, words[0].y, words[1].y};
    const uint2 none = make_uint2(0, 0);
    int first[4] = {float_sum_start, float_sum_start, float_sum_start, float_sum_start};
    int second[4] = {float_sum_start, float_sum_start, float_sum_start, float_sum_start};
    mma_int8(levels, !TwoScales || quad_lane() < 2 ? uses.words : none, first);
    if constexpr (TwoScales) mma_int8(levels, quad_lane() < 2 ? none : uses.words, second);
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const float4 row = scalings[i / 2], input = uses.scalings[i % 2];
      float product = scaled_sum(first[i], row.x);
      if constexpr (TwoScales) product = fmaf(float_of_sum(second[i]), row.y, product);
      const float sum = fmaf(product, input.x, sums[i]);
      sums[i] = TwoScales ? fmaf(row.w, input.z, fmaf(row.z, input.y, sum)) : fmaf(row.z, input.w, sum);
    }
  }

  // float_of_sum(sum) * scale, in one instruction for each use. A block's scale has at most 22 significant bits, so the
  // product with the start is exact.
  static __device__ __forceinline__ float scaled_sum(int sum, float scale) {
    return fmaf(__int_as_float(sum), scale, -__int_as_float(float_sum_start) * scale);
  }
};

// A part of floats beside quantised ones is small, so a warp just takes a use at a time.
__device__ __forceinline__ void multiply_floats(const StoredArgs& args, const StoredPart& part, uint32_t first_row,
                                                uint32_t rows, const UseList& list, uint32_t first_use, uint32_t uses) {
  for (uint32_t entry = threadIdx.x / warp_lanes; entry < uses; entry += blockDim.x / warp_lanes) {
    const uint32_t use = list[first_use + entry];
    for (uint32_t first = first_row; first < min(part.outputs, first_row + rows); first += 4) {
      float sums[4];
      blocks::dot_rows(part, first, args.input, use / args.input.uses_per_row, sums);
      write_warp_outputs(args, part, use, first, sums);
    }
  }
}

}  // namespace hotrow::gpu::fragments
