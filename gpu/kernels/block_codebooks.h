#pragma once

#include <type_traits>

#include "gpu/kernels/block_group.h"
#include "runtime/weights/codebooks.h"

// Reads 32 weights of a codebook type (runtime/weights/codebooks.h).
namespace hotrow::gpu::blocks {

// An entry is a selector for prmt, with a nibble for each weight. That is half the size of its levels, and a warp's
// load costs by the cache lines that it touches.
template <CodebookName Name>
constexpr auto selectors_of = tabulate<Name, std::conditional_t<codebook_of(Name).weights == 8, uint32_t, uint16_t>>(
    [](uint32_t weight, uint32_t code) { return code << 4 * weight; });

template <CodebookName Name>
__device__ const auto device_selectors = selectors_of<Name>;

// The levels of four codes from `first`, as signed bytes.
HOTROW_SHARED constexpr uint32_t four_levels(const Codebook& book, uint32_t first, bool sign) {
  uint32_t bytes = 0;
  for (uint32_t i = 0; i < 4; ++i) bytes |= static_cast<uint32_t>(book.level(first + i, sign) & 255) << 8 * i;
  return bytes;
}

// The `Count` items of a group. Blocks are aligned only to two bytes.
template <PackedItems Items, uint32_t Count>
__device__ __forceinline__ void read_items(const uint8_t* block, uint32_t group, uint32_t (&out)[Count]) {
  constexpr PackedItems items = Items;
  constexpr uint32_t skip = items.first_bit % 16, span = skip + (Count - 1) * items.step + items.bits;
  constexpr uint32_t group_bits = items.bit(Count) - items.bit(0), pair_count = (span + 15) / 16;
  constexpr bool even = items.bit(2 * Count) == items.bit(0) + 2 * group_bits;
  const uint32_t start = even ? items.first_bit + group * group_bits : items.bit(group * Count);
  uint32_t pairs[pair_count];
#pragma unroll
  for (uint32_t i = 0; i < pair_count; ++i) pairs[i] = __ldg(reinterpret_cast<const uint16_t*>(block) + start / 16 + i);
#pragma unroll
  for (uint32_t i = 0; i < Count; ++i) {
    if constexpr (pair_count == 1) {
      out[i] = pairs[0] >> start % 16 >> i * items.step & items.mask();
    } else {
      const uint32_t bit = skip + i * items.step, next = bit % 16 + items.bits > 16 ? pairs[bit / 16 + 1] : 0;
      out[i] = (pairs[bit / 16] | next << 16) >> bit % 16 & items.mask();
    }
  }
}

// Bit i of `signs` becomes bit 2 of nibble i, which in a selector picks prmt's second operand. The even and the odd
// bits are multiplied apart, so that no carry reaches a bit that is kept.
__device__ __forceinline__ uint32_t sign_selectors(uint32_t signs) {
  return ((signs & 0x55) * 0x104104 & 0x04040404) | ((signs & 0xAA) * 0x820820 & 0x40404040);
}

// `index` counts the block's groups of 32.
template <WeightType Type>
__device__ __forceinline__ Group read_entries(const uint8_t* block, uint32_t index) {
  constexpr BlockFormat format = format_of(Type);
  constexpr CodebookFormat layout = codebook_format_of(Type);
  constexpr Codebook book = codebook_of(layout.name);
  constexpr uint32_t count = group_inputs / book.weights;
  constexpr uint32_t plus = four_levels(book, 0, false), minus = four_levels(book, 0, true);

  uint32_t indices[count], high[count] = {}, signs[4], multipliers[group_inputs / format.group];
  read_items<layout.indices>(block, index, indices);
  if constexpr (layout.high_indices.bits > 0) read_items<layout.high_indices>(block, index, high);
  read_items<layout.signs>(block, index, signs);
  read_items<layout.multipliers>(block, index, multipliers);

  Group group{};
#pragma unroll
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t codes = device_selectors<layout.name>.entries[indices[i] | high[i] << 8];
    const uint32_t bits = signs[i * book.weights / 8];
    const uint32_t sides = layout.signs.bits == 1   ? bits * 0x44444444
                           : layout.signs.bits == 7 ? sign_selectors(bits + (__popc(bits) << 7))
                                                    : sign_selectors(bits);
    if constexpr (book.weights == 8) {
      group.levels[2 * i] = static_cast<int>(prmt(plus, minus, codes | sides));
      group.levels[2 * i + 1] = static_cast<int>(prmt(plus, minus, (codes | sides) >> 16));
    } else {
      constexpr uint32_t upper = four_levels(book, 4, false);
      const uint32_t sizes = prmt(plus, upper, codes), negated = 0x01010100 - sizes;  // no size is zero
      group.levels[i] = static_cast<int>(prmt(sizes, negated, (sides | 0x32103210) >> i % 2 * 16));
    }
  }

  float scale = 0;
  if constexpr (layout.scattered_scale) {
    uint32_t words[2];
    load_words<format.bytes>(block + format.scale_at, words);
    scale = half_to_float(gather_scale(words[0] | uint64_t{words[1]} << 32));
  } else {
    scale = load_half(block + format.scale_at);
  }
#pragma unroll
  for (uint32_t half = 0; half < 2; ++half) {
    const uint32_t multiplier = multipliers[half * 16 / format.group];
    group.scales[half] = scale * book.unit * static_cast<float>(2 * multiplier + 1);
  }
  return group;
}

}  // namespace hotrow::gpu::blocks
