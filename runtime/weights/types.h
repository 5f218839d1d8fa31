#pragma once

#include <cstdint>

#include "runtime/base/shared.h"

// How model files store weights, as data. Every quantised type has the same form: in each group of 16 or 32,
//
//   weight = scale * level + shift
//
// where a level is a small integer: one or two bit fields, a digit in base 3, or part of an entry of a codebook
// (codebooks.h). Kernels are written over this description.
namespace hotrow {

// clang-format off
#define HOTROW_BLOCK_TYPES(X) \
  X(q4_0) X(q4_1) X(q5_0) X(q5_1) X(q8_0) X(q2_k) X(q3_k) X(q4_k) X(q5_k) X(q6_k) X(iq4_nl) X(iq4_xs) X(mxfp4) \
  X(iq1_s) X(iq1_m) X(iq2_xxs) X(iq2_xs) X(iq2_s) X(iq3_xxs) X(iq3_s) X(tq1_0) X(tq2_0) X(nvfp4) X(q1_0) X(q2_0)
// clang-format on

// Packed files store these numbers.
enum class WeightType : uint8_t {
  f32,
  f16,
  bf16,
#define HOTROW_ENUMERATOR(name) name,
  HOTROW_BLOCK_TYPES(HOTROW_ENUMERATOR)
#undef HOTROW_ENUMERATOR
      f8_e4m3,
};
constexpr uint32_t weight_types = static_cast<uint32_t>(WeightType::f8_e4m3) + 1;

HOTROW_SHARED constexpr bool is_float(WeightType type) {
  return type <= WeightType::bf16 || type == WeightType::f8_e4m3;
}

// `span` bytes hold the lowest `bits` of `span` consecutive weights, then those of the next `span` weights above them,
// and so on until the bytes are full.
struct BitField {
  uint32_t at = 0;
  uint32_t bits = 0;
  uint32_t span = 1;

  HOTROW_SHARED constexpr uint32_t byte(uint32_t weight) const {
    return at + weight / (span * 8 / bits) * span + weight % span;
  }
  HOTROW_SHARED constexpr uint32_t shift(uint32_t weight) const { return weight / span % (8 / bits) * bits; }
  HOTROW_SHARED constexpr uint32_t mask() const { return (1U << bits) - 1; }
};

// With `signs`, a bit stands for -1 or 1.
enum class Levels : uint8_t { plain, signed_bytes, iq4_table, fp4_table, signs, trits, codebook };

// A block has a 16-bit float scale, and with shifts a second after it; the FP4 types have a byte for each group
// instead. From `nibbles` on, the floats are multiplied by a small integer for each group, packed in one of five ways.
enum class Scaling : uint8_t { half, exponent, fp8, nibbles, six_bits, six_bit_pairs, bytes, iq4_six_bits };

struct BlockFormat {
  uint32_t weights = 1;
  uint32_t bytes = 0;
  uint32_t group = 32;
  BitField low;
  BitField high;
  uint32_t offset = 0;  // a level that is not from a table is its bits or its digit, less this
  Scaling scaling = Scaling::half;
  uint32_t scale_at = 0;
  uint32_t multipliers_at = 0;
  bool shifts = false;
  Levels levels = Levels::plain;

  HOTROW_SHARED constexpr bool has_multipliers() const { return scaling >= Scaling::nibbles; }
  HOTROW_SHARED constexpr bool has_table() const { return levels == Levels::iq4_table || levels == Levels::fp4_table; }
};

HOTROW_SHARED constexpr BlockFormat format_of(WeightType type) {
  using enum Scaling;
  // clang-format off
  switch (type) {
    case WeightType::f32:
      return {.weights = 1, .bytes = 4};
    case WeightType::q4_0:
      return {.weights = 32, .bytes = 18, .low = {.at = 2, .bits = 4, .span = 16}, .offset = 8};
    case WeightType::q4_1:
      return {.weights = 32, .bytes = 20, .low = {.at = 4, .bits = 4, .span = 16}, .shifts = true};
    case WeightType::q5_0:
      return {.weights = 32, .bytes = 22, .low = {.at = 6, .bits = 4, .span = 16},
              .high = {.at = 2, .bits = 1, .span = 1}, .offset = 16};
    case WeightType::q5_1:
      return {.weights = 32, .bytes = 24, .low = {.at = 8, .bits = 4, .span = 16},
              .high = {.at = 4, .bits = 1, .span = 1}, .shifts = true};
    case WeightType::q8_0:
      return {.weights = 32, .bytes = 34, .low = {.at = 2, .bits = 8, .span = 32}, .levels = Levels::signed_bytes};
    case WeightType::q2_k:
      return {.weights = 256, .bytes = 84, .group = 16, .low = {.at = 16, .bits = 2, .span = 32}, .scaling = nibbles,
              .scale_at = 80, .shifts = true};
    case WeightType::q3_k:
      return {.weights = 256, .bytes = 110, .group = 16, .low = {.at = 32, .bits = 2, .span = 32},
              .high = {.at = 0, .bits = 1, .span = 32}, .offset = 4, .scaling = six_bits, .scale_at = 108,
              .multipliers_at = 96};
    case WeightType::q4_k:
      return {.weights = 256, .bytes = 144, .low = {.at = 16, .bits = 4, .span = 32}, .scaling = six_bit_pairs,
              .multipliers_at = 4, .shifts = true};
    case WeightType::q5_k:
      return {.weights = 256, .bytes = 176, .low = {.at = 48, .bits = 4, .span = 32},
              .high = {.at = 16, .bits = 1, .span = 32}, .scaling = six_bit_pairs, .multipliers_at = 4,
              .shifts = true};
    case WeightType::q6_k:
      return {.weights = 256, .bytes = 210, .group = 16, .low = {.at = 0, .bits = 4, .span = 64},
              .high = {.at = 128, .bits = 2, .span = 32}, .offset = 32, .scaling = bytes, .scale_at = 208,
              .multipliers_at = 192};
    case WeightType::iq4_nl:
      return {.weights = 32, .bytes = 18, .low = {.at = 2, .bits = 4, .span = 16}, .levels = Levels::iq4_table};
    case WeightType::iq4_xs:
      return {.weights = 256, .bytes = 136, .low = {.at = 8, .bits = 4, .span = 16}, .scaling = iq4_six_bits,
              .levels = Levels::iq4_table};
    case WeightType::mxfp4:
      return {.weights = 32, .bytes = 17, .low = {.at = 1, .bits = 4, .span = 16}, .scaling = exponent,
              .levels = Levels::fp4_table};
    case WeightType::iq1_s:
      return {.weights = 256, .bytes = 50, .levels = Levels::codebook};
    case WeightType::iq1_m:
      return {.weights = 256, .bytes = 56, .group = 16, .scale_at = 48, .levels = Levels::codebook};
    case WeightType::iq2_xxs:
      return {.weights = 256, .bytes = 66, .levels = Levels::codebook};
    case WeightType::iq2_xs:
      return {.weights = 256, .bytes = 74, .group = 16, .levels = Levels::codebook};
    case WeightType::iq2_s:
      return {.weights = 256, .bytes = 82, .group = 16, .levels = Levels::codebook};
    case WeightType::iq3_xxs:
      return {.weights = 256, .bytes = 98, .levels = Levels::codebook};
    case WeightType::iq3_s:
      return {.weights = 256, .bytes = 110, .levels = Levels::codebook};
    case WeightType::tq1_0:
      return {.weights = 256, .bytes = 54, .offset = 1, .scale_at = 52, .levels = Levels::trits};
    case WeightType::tq2_0:
      return {.weights = 256, .bytes = 66, .low = {.at = 0, .bits = 2, .span = 32}, .offset = 1, .scale_at = 64};
    case WeightType::nvfp4:
      return {.weights = 64, .bytes = 36, .group = 16, .low = {.at = 4, .bits = 4, .span = 8}, .scaling = fp8,
              .levels = Levels::fp4_table};
    case WeightType::q1_0:
      return {.weights = 128, .bytes = 18, .low = {.at = 2, .bits = 1, .span = 1}, .offset = 1,
              .levels = Levels::signs};
    case WeightType::q2_0:
      return {.weights = 64, .bytes = 18, .low = {.at = 2, .bits = 2, .span = 1}, .offset = 1};
    case WeightType::f8_e4m3:
      return {.weights = 1, .bytes = 1};
    default:
      return {.weights = 1, .bytes = 2};
  }
  // clang-format on
}

// FP4's values are doubled to make them whole, and its scale is halved.
constexpr int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr int8_t fp4_levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// The bits of the float 2^(exponent - 128).
HOTROW_SHARED constexpr uint32_t fp4_scale_bits(uint32_t exponent) {
  return exponent < 2 ? 0x00200000U << exponent : (exponent - 1) << 23;
}

// An NVFP4 group's scale is fp8_scale_factor times this 16-bit float. The byte is an unsigned E4M3, whose NaN means 0.
constexpr float fp8_scale_factor = 128;
HOTROW_SHARED constexpr uint16_t fp8_scale_half(uint32_t byte) { return byte == 0x7F ? 0 : (byte & 0x7F) << 7; }

// In TQ1_0 a byte is a fraction of 256 whose leading digits in base 3 are weights. 32 bytes hold five digits each, then
// 16 bytes five, then 4 bytes four. A weight's digit is the first of (byte * power) % 256.
struct TritPlace {
  uint32_t byte;
  uint32_t power;
};
HOTROW_SHARED constexpr TritPlace trit_place(uint32_t weight) {
  constexpr uint64_t powers_of_three = 0x511B090301;
  const uint32_t digit = weight < 160 ? weight / 32 : weight < 240 ? weight / 16 - 10 : weight / 4 - 60;
  return {weight < 160   ? weight % 32
          : weight < 240 ? 32 + weight % 16
                         : 48 + weight % 4,
          static_cast<uint32_t>(powers_of_three >> 8 * digit & 255)};
}

// For four consecutive groups, as signed bytes. A group's shift is minus its multiplier times the block's second float.
struct Multipliers {
  uint32_t scales;
  uint32_t shifts;
};

// Those of groups 4 * quad onwards. `word(i)` reads the i-th 32 bits from the format's multipliers_at.
template <class Word>
HOTROW_SHARED Multipliers multipliers_of(Scaling scaling, uint32_t quad, Word word) {
  constexpr uint32_t ones = 0x01010101, nibbles = 15 * ones, signs = 128 * ones;
  uint32_t six_bits = 0;
  switch (scaling) {
    case Scaling::nibbles:
      return {word(quad) & nibbles, word(quad) >> 4 & nibbles};
    case Scaling::six_bit_pairs:
      if (quad == 0) return {word(0) & 63 * ones, word(1) & 63 * ones};
      return {(word(2) & nibbles) | (word(0) >> 2 & 48 * ones), (word(2) >> 4 & nibbles) | (word(1) >> 2 & 48 * ones)};
    case Scaling::six_bits:
      six_bits = (word(quad % 2) >> quad / 2 * 4 & nibbles) | (word(2) >> 2 * quad & 3 * ones) << 4;
      break;
    case Scaling::iq4_six_bits: {
      uint32_t low = word(1) >> 16 * quad & 0xFFFF, high = word(0) >> (16 + 8 * quad) & 0xFF;
      low = (low | low << 8) & 0x00FF00FF;
      high = (high | high << 12) & 0x000F000F;
      six_bits = ((low | low << 4) & nibbles) | ((high | high << 6) & 3 * ones) << 4;
      break;
    }
    default:
      return {word(quad), 0};
  }
  return {((six_bits | signs) - 32 * ones) ^ signs, 0};  // each less 32, without borrowing from its neighbour
}

}  // namespace hotrow
