#pragma once

#include "gpu/kernels/block_group.h"

// Reads 32 weights of a type without a codebook.
namespace hotrow::gpu::blocks {

// The field of 16 weights from `first`, moved to bit `to` of each byte, is added to `codes`.
template <uint32_t Alignment, BitField Field>
__device__ __forceinline__ void add_field(const uint8_t* block, uint32_t first, uint32_t to, int* codes) {
  constexpr BitField field = Field;
  const auto* pairs = reinterpret_cast<const uint16_t*>(block + field.byte(first));
  if constexpr (field.span == 1 && field.bits == 1) {
    const uint32_t bits = __ldg(pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) codes[i] |= (bits >> 4 * i & 15) * (0x00204081 << to) & 0x01010101 << to;
  } else if constexpr (field.span == 1) {
    const uint32_t bits[2] = {__ldg(pairs), __ldg(pairs + 1)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t nibbles = prmt(bits[i / 2], 0, 0x4440 + i % 2) * 0x1001;
      codes[i] |= (nibbles | nibbles << 6) & 0x03030303;
    }
  } else {
    uint32_t words[4];
    load_words<Alignment>(block + field.byte(first), words);
#pragma unroll
    for (int i = 0; i < 4; ++i) codes[i] |= (words[i] >> field.shift(first) & field.mask() * 0x01010101) << to;
  }
}

// The digits of the 16 weights from `first` of a TQ1_0 block.
template <uint32_t Alignment>
__device__ __forceinline__ void read_trits(const uint8_t* block, uint32_t first, int* codes) {
  constexpr uint32_t last_run = 240, even = 0x00FF00FF;
  const bool last = first == last_run;  // its four words are one, which ends the 16 bytes that are loaded
  const TritPlace place = trit_place(first);
  uint32_t words[4];
  load_words<Alignment>(block + place.byte - (last ? 12 : 0), words);
#pragma unroll
  for (uint32_t i = 0; i < 4; ++i) {
    const uint32_t word = last ? words[3] : words[i], power = last ? trit_place(last_run + 4 * i).power : place.power;
    const auto tripled = [&](uint32_t bytes) { return (bytes * power & even) * 3; };
    codes[i] = static_cast<int>(prmt(tripled(word & even), tripled(prmt(word, 0, 0x4341)), 0x7351));
  }
}

constexpr ByteTable iq4_table = byte_table(iq4_levels, 0), fp4_table = byte_table(fp4_levels, 0);

// The signed levels of 32 weights whose codes are the nibbles of 16 bytes.
template <uint32_t Alignment, uint32_t Span>
__device__ __forceinline__ void look_up_nibbles(const ByteTable& table, const uint8_t* from, int* levels) {
  uint32_t words[4];
  load_words<Alignment>(from, words);
#pragma unroll
  for (uint32_t i = 0; i < 4; ++i) {
    const uint32_t codes = words[i] & 0x77777777, sides = 0x32103210 | (words[i] & 0x88888888) >> 1;
    const auto four = [&](uint32_t shift) {
      return prmt(prmt(table.words[0], table.words[1], codes >> shift),
                  prmt(table.words[2], table.words[3], codes >> shift), sides >> shift);
    };
    const uint32_t low = four(0), high = four(16), at = 4 * i / Span * Span / 2 + i % (Span / 4);
    levels[at] = static_cast<int>(prmt(low, high, 0x6420));
    levels[at + Span / 4] = static_cast<int>(prmt(low, high, 0x7531));
  }
}

template <WeightType Type>
__device__ __forceinline__ void read_levels(const uint8_t* block, uint32_t first, int* levels) {
  constexpr BlockFormat format = format_of(Type);
  if constexpr (format.has_table()) {
    constexpr ByteTable table = format.levels == Levels::iq4_table ? iq4_table : fp4_table;
    look_up_nibbles<format.bytes, format.low.span>(table, block + format.low.byte(first), levels);
  } else {
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t run = first + 16 * half;
      if constexpr (format.levels == Levels::trits) {
        read_trits<format.bytes>(block, run, levels + 4 * half);
      } else {
        add_field<format.bytes, format.low>(block, run, format.levels == Levels::signs ? 1 : 0, levels + 4 * half);
      }
      if constexpr (format.high.bits > 0)
        add_field<format.bytes, format.high>(block, run, format.low.bits, levels + 4 * half);
    }
  }
}

// From weight `first` of the block.
template <WeightType Type>
__device__ __forceinline__ Group read_fields(const uint8_t* block, uint32_t first) {
  constexpr BlockFormat format = format_of(Type);
  Group group{};
  if constexpr (format.scaling == Scaling::fp8) {
    const uint32_t bytes = __ldg(reinterpret_cast<const uint16_t*>(block + first / format.group));
    group.scales[0] = fp8_scale_factor * half_to_float(fp8_scale_half(bytes & 255));
    group.scales[1] = fp8_scale_factor * half_to_float(fp8_scale_half(bytes >> 8));
  } else {
    group.scales[0] = format.scaling == Scaling::exponent ? __uint_as_float(fp4_scale_bits(__ldg(block)))
                                                          : load_half(block + format.scale_at);
    group.scales[1] = group.scales[0];
  }
  const float shift = format.shifts ? load_half(block + format.scale_at + 2) : 0;
  Multipliers multipliers{};
  if constexpr (format.has_multipliers()) {
    const uint8_t* packed = block + format.multipliers_at;
    multipliers = multipliers_of(format.scaling, first / format.group / 4, [=](uint32_t i) {
      uint32_t word[1];
      load_words<format_of(Type).bytes>(packed + 4 * i, word);
      return word[0];
    });
  }
  read_levels<Type>(block, first, group.levels);
#pragma unroll
  for (uint32_t half = 0; half < 2; ++half) {
    group.shifts[half] = shift;
    if constexpr (format.has_multipliers()) {
      const uint32_t byte = (first + (format.group == 16 ? 16 * half : 0)) / format.group % 4 * 8;
      group.scales[half] *= static_cast<int8_t>(multipliers.scales >> byte);
      group.shifts[half] *= -static_cast<float>(multipliers.shifts >> byte & 255);
    }
    if constexpr (format.offset > 0) group.shifts[half] = group.scales[half] * -static_cast<float>(format.offset);
  }
  return group;
}

}  // namespace hotrow::gpu::blocks
