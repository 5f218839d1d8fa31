#pragma once

#include "gpu/kernels/block_codebooks.h"
#include "gpu/kernels/block_fields.h"

// Reads 32 weights of any type, by the type's description alone (runtime/weights/types.h).
namespace hotrow::gpu::blocks {

template <WeightType Type>
__device__ __forceinline__ Group read_group(const uint8_t* row, uint32_t index) {
  constexpr BlockFormat format = format_of(Type);
  constexpr uint32_t groups = format.weights / group_inputs;
  const uint8_t* block = row + index / groups * format.bytes;
  if constexpr (format.levels == Levels::codebook) {
    return read_entries<Type>(block, index % groups);
  } else {
    return read_fields<Type>(block, index % groups * group_inputs);
  }
}

template <WeightType Type>
struct Tag {
  static constexpr WeightType type = Type;
};

// Calls visit(Tag<Type>()) for a quantised type.
template <class Visit>
__device__ __forceinline__ void visit_type(WeightType type, Visit visit) {
  switch (type) {
#define HOTROW_CASE(name) \
  case WeightType::name:  \
    return visit(Tag<WeightType::name>());
    HOTROW_BLOCK_TYPES(HOTROW_CASE)
#undef HOTROW_CASE
    default:
      return;
  }
}

__device__ inline Group read_any_group(WeightType type, const uint8_t* row, uint32_t index) {
  Group group{};
  visit_type(type, [&](auto tag) { group = read_group<decltype(tag)::type>(row, index); });
  return group;
}

__device__ __forceinline__ float dot(const Group& group, const InputGroup& input) {
  int sums[2] = {float_sum_start, float_sum_start};
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i / 4] = __dp4a(group.levels[i], input.words[i], sums[i / 4]);
  return (float_of_sum(sums[0]) * group.scales[0] + float_of_sum(sums[1]) * group.scales[1]) * input.scale +
         group.shifts[0] * input.totals[0] + group.shifts[1] * input.totals[1];
}

__device__ __forceinline__ float read_float(WeightType type, const uint8_t* row, uint32_t i) {
  if (type == WeightType::f32) return __ldg(reinterpret_cast<const float*>(row) + i);
  if (type == WeightType::f8_e4m3) return fp8_to_float(__ldg(row + i));
  const uint16_t bits = __ldg(reinterpret_cast<const uint16_t*>(row) + i);
  return type == WeightType::f16 ? half_to_float(bits) : from_bfloat(bits);
}

// Eight weights of a float type, from a row that is aligned to the size of eight.
__device__ __forceinline__ void read_floats(WeightType type, const uint8_t* row, uint32_t first, float (&out)[8]) {
  if (type == WeightType::f8_e4m3) {
    const uint2 bytes = __ldg(reinterpret_cast<const uint2*>(row + first));
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i] = fp8_to_float((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8 & 255);
    return;
  }
  uint32_t words[2][4];
  load_words<16>(row + first * (type == WeightType::f32 ? 4 : 2), words[0]);
  if (type == WeightType::f32) load_words<16>(row + 4 * first + 16, words[1]);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto bits = static_cast<uint16_t>(words[0][i / 2] >> i % 2 * 16);
    out[i] = type == WeightType::f32   ? __uint_as_float(words[i / 4][i % 4])
             : type == WeightType::f16 ? half_to_float(bits)
                                       : from_bfloat(bits);
  }
}

// A warp's dot products of `Rows` rows from `first` with one row of the input. Rows past the end repeat the last.
template <uint32_t Rows>
__device__ __forceinline__ void dot_rows(const StoredPart& part, uint32_t first, const PreparedInput& input,
                                         uint32_t input_row, float (&sums)[Rows]) {
  const uint32_t lane = threadIdx.x % warp_lanes;
  const uint8_t* rows[Rows];
#pragma unroll
  for (uint32_t r = 0; r < Rows; ++r)
    rows[r] = part.rows + size_t{min(first + r, part.outputs - 1)} * part.row_bytes, sums[r] = 0;
  if (!is_float(part.type)) {
    visit_type(part.type, [&](auto tag) {
      for (uint32_t g = lane; g < input.count; g += warp_lanes) {
        const InputGroup x = input.groups[size_t{input_row} * input.count + g];
#pragma unroll
        for (uint32_t r = 0; r < Rows; ++r) sums[r] += dot(read_group<decltype(tag)::type>(rows[r], g), x);
      }
    });
  } else {
    const float* x = input.floats + size_t{input_row} * input.count * group_inputs;
    const uint32_t wide = input.width % 8 == 0 ? input.width : 0;
    for (uint32_t i = 8 * lane; i < wide; i += 8 * warp_lanes) {
      const float4 low = *reinterpret_cast<const float4*>(x + i), high = *reinterpret_cast<const float4*>(x + i + 4);
#pragma unroll
      for (uint32_t r = 0; r < Rows; ++r) {
        float w[8];
        read_floats(part.type, rows[r], i, w);
        sums[r] += w[0] * low.x + w[1] * low.y + w[2] * low.z + w[3] * low.w + w[4] * high.x + w[5] * high.y +
                   w[6] * high.z + w[7] * high.w;
      }
    }
    for (uint32_t i = wide + lane; i < input.width; i += warp_lanes) {
#pragma unroll
      for (uint32_t r = 0; r < Rows; ++r) sums[r] += read_float(part.type, rows[r], i) * x[i];
    }
  }
#pragma unroll
  for (uint32_t r = 0; r < Rows; ++r) sums[r] = warp_sum(sums[r]);
}

}  // namespace hotrow::gpu::blocks
