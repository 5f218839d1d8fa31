#pragma once

#include "runtime/weights/codebook_digits.h"
#include "runtime/weights/types.h"

// The types with Levels::codebook, as data. Every 4 or 8 weights store an index, whose entry in the codebook has a code
// for each of them. The code and a sign bit give the level, and in each group
//
//   weight = the block's scale * unit * (2 * multiplier + 1) * level
namespace hotrow {

enum class CodebookName : uint8_t { iq1, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s };

struct Codebook {
  uint32_t entries;
  uint32_t weights;  // of an entry
  float unit;
  int8_t levels[8];  // by code, with the sign bit clear; they ascend

  // IQ1's levels are -8, 0 and 8 plus one, or with the sign bit less one.
  HOTROW_SHARED constexpr int level(uint32_t code, bool sign) const {
    return !sign ? levels[code] : levels[0] < 0 ? levels[code] - 2 : -levels[code];
  }
  HOTROW_SHARED constexpr int largest_level() const { return levels[weights == 8 ? 2 : 7]; }
};

HOTROW_SHARED constexpr Codebook codebook_of(CodebookName name) {
  switch (name) {
    case CodebookName::iq1:
      return {.entries = 2048, .weights = 8, .unit = 0.125F, .levels = {-7, 1, 9}};
    case CodebookName::iq2_xxs:
      return {.entries = 256, .weights = 8, .unit = 0.125F, .levels = {8, 25, 43}};
    case CodebookName::iq2_xs:
      return {.entries = 512, .weights = 8, .unit = 0.125F, .levels = {8, 25, 43}};
    case CodebookName::iq2_s:
      return {.entries = 1024, .weights = 8, .unit = 0.125F, .levels = {8, 25, 43}};
    case CodebookName::iq3_xxs:
      return {.entries = 256, .weights = 4, .unit = 0.5F, .levels = {2, 6, 10, 14, 18, 22, 26, 31}};
    default:
      return {.entries = 512, .weights = 4, .unit = 1, .levels = {1, 3, 5, 7, 9, 11, 13, 15}};
  }
}

template <class Entry, uint32_t Size>
struct CodebookTable {
  alignas(64) Entry entries[Size];
};

// A codebook in the layout that a kernel wants: `place(weight, code)` gives the bits of an entry for one of its
// weights.
template <CodebookName Name, class Entry, class Place>
constexpr auto tabulate(Place place) {
  namespace digits = codebook_digits;
  constexpr const char* by_name[] = {digits::iq1,   digits::iq2_xxs, digits::iq2_xs,
                                     digits::iq2_s, digits::iq3_xxs, digits::iq3_s};
  constexpr Codebook book = codebook_of(Name);
  constexpr uint32_t code_bits = 16 / book.weights;
  CodebookTable<Entry, book.entries> table{};
  const char* digit = by_name[static_cast<uint32_t>(Name)];
  for (Entry& entry : table.entries) {
    uint32_t codes = 0;
    for (const char* end = digit + 4; digit < end; ++digit)
      codes = codes << 4 | (*digit - (*digit < 'a' ? '0' : 'a' - 10));
    for (uint32_t i = 0; i < book.weights; ++i) entry |= place(i, codes >> code_bits * i & ((1 << code_bits) - 1));
  }
  return table;
}

// Integers of `bits` bits in a block. They come in runs of `run`, `step` bits apart, and a run starts every `stride`
// bits.
struct PackedItems {
  uint32_t first_bit = 0;
  uint32_t bits = 0;
  uint32_t run = 1;
  uint32_t step = 0;
  uint32_t stride = 0;

  HOTROW_SHARED constexpr uint32_t bit(uint32_t item) const {
    return first_bit + item / run * stride + item % run * step;
  }
  HOTROW_SHARED constexpr uint32_t mask() const { return (1U << bits) - 1; }
  HOTROW_SHARED constexpr bool are_plain_bytes() const { return bits == 8 && step == 8 && stride == 8 * run; }
};

HOTROW_SHARED constexpr PackedItems evenly_spaced(uint32_t first_bit, uint32_t bits, uint32_t step) {
  return {first_bit, bits, 1, step, step};
}

struct CodebookFormat {
  CodebookName name;
  PackedItems indices;
  PackedItems high_indices;  // bits 8 and up, if they lie apart
  // One for every 8 weights. With 7 bits, the eighth makes the count of minus signs even. A single bit counts for
  // all 8.
  PackedItems signs;
  PackedItems multipliers;
  bool scattered_scale = false;  // see gather_scale()
};

HOTROW_SHARED constexpr CodebookFormat codebook_format_of(WeightType type) {
  // clang-format off
  switch (type) {
    case WeightType::iq1_s:
      return {.name = CodebookName::iq1, .indices = evenly_spaced(2 * 8, 8, 8),
              .high_indices = {.first_bit = 34 * 8, .bits = 3, .run = 4, .step = 3, .stride = 16},
              .signs = {.first_bit = 34 * 8 + 15, .bits = 1, .run = 4, .step = 0, .stride = 16},
              .multipliers = evenly_spaced(34 * 8 + 12, 3, 16)};
    case WeightType::iq1_m:
      return {.name = CodebookName::iq1, .indices = evenly_spaced(0, 8, 8), .high_indices = evenly_spaced(32 * 8, 3, 4),
              .signs = evenly_spaced(32 * 8 + 3, 1, 4),
              .multipliers = {.first_bit = 48 * 8, .bits = 3, .run = 4, .step = 3, .stride = 16},
              .scattered_scale = true};
    case WeightType::iq2_xxs:
      return {.name = CodebookName::iq2_xxs,
              .indices = {.first_bit = 2 * 8, .bits = 8, .run = 4, .step = 8, .stride = 64},
              .signs = {.first_bit = 6 * 8, .bits = 7, .run = 4, .step = 7, .stride = 64},
              .multipliers = evenly_spaced(6 * 8 + 28, 4, 64)};
    case WeightType::iq2_xs:
      return {.name = CodebookName::iq2_xs, .indices = evenly_spaced(2 * 8, 9, 16),
              .signs = evenly_spaced(2 * 8 + 9, 7, 16), .multipliers = evenly_spaced(66 * 8, 4, 4)};
    case WeightType::iq2_s:
      return {.name = CodebookName::iq2_s, .indices = evenly_spaced(2 * 8, 8, 8),
              .high_indices = evenly_spaced(66 * 8, 2, 2), .signs = evenly_spaced(34 * 8, 8, 8),
              .multipliers = evenly_spaced(74 * 8, 4, 4)};
    case WeightType::iq3_xxs:
      return {.name = CodebookName::iq3_xxs, .indices = evenly_spaced(2 * 8, 8, 8),
              .signs = {.first_bit = 66 * 8, .bits = 7, .run = 4, .step = 7, .stride = 32},
              .multipliers = evenly_spaced(66 * 8 + 28, 4, 32)};
    default:
      return {.name = CodebookName::iq3_s, .indices = evenly_spaced(2 * 8, 8, 8),
              .high_indices = evenly_spaced(66 * 8, 1, 1), .signs = evenly_spaced(74 * 8, 8, 8),
              .multipliers = evenly_spaced(106 * 8, 4, 4)};
  }
  // clang-format on
}

// IQ1_M keeps its 16-bit float in the top nibbles of the four 16-bit words at scale_at.
HOTROW_SHARED constexpr uint16_t gather_scale(uint64_t words) {
  uint64_t nibbles = words >> 12 & 0x000F000F000F000F;
  nibbles |= nibbles >> 12;
  return static_cast<uint16_t>(nibbles | nibbles >> 24);
}

}  // namespace hotrow
