#pragma once

#include "cpu/kernels/stored.h"
#include "cpu/kernels/vector_common.h"

// Reads a chunk of a type without a codebook into vectors, by the type's description alone. Everything here folds into
// a few instructions once the loop over a chunk's vectors is unrolled.
namespace hotrow::cpu {
namespace {

template <class T>
HOTROW_INLINE T load_unaligned(const std::byte* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

// The scales and shifts of a chunk's groups, eight to a vector.
template <size_t Groups>
struct GroupScales {
  __m256 scales[Groups / 8];
  __m256 shifts[Groups / 8];
};

// `Short` is for the end of a row of small blocks. Its missing blocks repeat the last one, and meet zero inputs.
template <class V, WeightType Type, bool Short = false>
class Chunk {
 public:
  static constexpr BlockFormat format = format_of(Type);
  static constexpr size_t groups = chunk_weights / format.group, bytes = chunk_weights / format.weights * format.bytes;
  static constexpr size_t vector_weights = 4 * V::lanes, vectors = chunk_weights / vector_weights;
  // The bits of an unsigned level. Those of 8 bits stay signed where there is no VNNI, since maddubs would saturate.
  static constexpr uint32_t bits = format.levels == Levels::plain       ? format.low.bits + format.high.bits
                                   : format.offset > 0                  ? 2
                                   : format.levels == Levels::fp4_table ? 5
                                                                        : 8;
  static constexpr int offset = format.levels == Levels::plain || format.offset > 0 ? format.offset
                                : bits == 8 && !V::vnni                             ? 0
                                                                                    : 1 << (bits - 1);

  HOTROW_INLINE Chunk(const std::byte* data, size_t weights) : data_(data), last_block_(weights / format.weights - 1) {}

  // Level + offset for the weights from vector * vector_weights.
  HOTROW_INLINE typename V::I levels(size_t vector) const {
    const uint32_t first = vector * vector_weights;
    if constexpr (format.levels == Levels::trits) {
      return trits(first);
    } else if constexpr (format.levels == Levels::signs) {
      return field<format.low>(first, 1);
    } else if constexpr (format.high.bits > 0) {
      return field<format.low>(first, 0) | field<format.high>(first, format.low.bits);
    } else if constexpr (format.levels == Levels::plain) {
      return field<format.low>(first, 0);
    } else if constexpr (format.levels == Levels::signed_bytes) {
      return field<format.low>(first, 0) ^ V::broadcast_byte(static_cast<int8_t>(offset));
    } else {
      const auto table = V::byte_table(format.levels == Levels::iq4_table ? iq4_levels : fp4_levels);
      return V::look_up(V::add_bytes(table, V::broadcast_byte(static_cast<int8_t>(offset))),
                        field<format.low>(first, 0));
    }
  }

  HOTROW_INLINE GroupScales<groups> scales() const {
    GroupScales<groups> out;
    if constexpr (format.scaling == Scaling::exponent) {
      const auto bits_of = [&](size_t i) {
        return static_cast<int>(fp4_scale_bits(load_unaligned<uint8_t>(block(i))));
      };
      out.scales[0] = _mm256_castsi256_ps(_mm256_setr_epi32(bits_of(0), bits_of(1), bits_of(2), bits_of(3), bits_of(4),
                                                            bits_of(5), bits_of(6), bits_of(7)));
    } else if constexpr (format.scaling == Scaling::fp8) {
      HOTROW_UNROLL
      for (size_t i = 0; i < groups / 8; ++i) {
        const __m128i codes =
            _mm_cvtepu8_epi16(_mm_unpacklo_epi32(_mm_loadu_si32(block(2 * i)), _mm_loadu_si32(block(2 * i + 1))));
        const __m128i seven_bits = _mm_set1_epi16(0x7F);
        const __m128i halves =
            _mm_slli_epi16(_mm_andnot_si128(_mm_cmpeq_epi16(codes, seven_bits), codes & seven_bits), 7);
        out.scales[i] = _mm256_cvtph_ps(halves) * fp8_scale_factor;
      }
    } else if constexpr (format.scaling == Scaling::half) {
      out.scales[0] = halves_at(format.scale_at);
      if constexpr (format.shifts) out.shifts[0] = halves_at(format.scale_at + 2);
    } else {
      const auto pair = format.shifts ? load_unaligned<uint32_t>(data_ + format.scale_at)
                                      : load_unaligned<uint16_t>(data_ + format.scale_at);
      const __m128 floats = _mm_cvtph_ps(_mm_cvtsi32_si128(static_cast<int>(pair ^ 0x80000000)));
      const auto word = [&](size_t i) { return load_unaligned<uint32_t>(data_ + format.multipliers_at + 4 * i); };
      HOTROW_UNROLL
      for (uint32_t i = 0; i < groups / 8; ++i) {
        const Multipliers low = multipliers_of(format.scaling, 2 * i, word),
                          high = multipliers_of(format.scaling, 2 * i + 1, word);
        out.scales[i] = eight_bytes(low.scales, high.scales) * _mm256_broadcastss_ps(floats);
        if (format.shifts)
          out.shifts[i] = eight_bytes(low.shifts, high.shifts) * _mm256_broadcastss_ps(_mm_movehdup_ps(floats));
      }
    }
    if constexpr (!format.shifts) {
      for (size_t i = 0; i < groups / 8; ++i) out.shifts[i] = out.scales[i] * static_cast<float>(-offset);
    }
    return out;
  }

 private:
  HOTROW_INLINE const std::byte* block(size_t index) const {
    return data_ + (Short ? smaller(index, last_block_) : index) * format.bytes;
  }

  HOTROW_INLINE __m256 halves_at(size_t at) const {
    const auto half = [&](size_t group) { return load_unaligned<int16_t>(block(group * 32 / format.weights) + at); };
    return _mm256_cvtph_ps(_mm_setr_epi16(half(0), half(1), half(2), half(3), half(4), half(5), half(6), half(7)));
  }

  HOTROW_INLINE static __m256 eight_bytes(uint32_t low, uint32_t high) {
    return _mm256_cvtepi32_ps(
        _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(static_cast<int64_t>(low | uint64_t{high} << 32))));
  }

  // The field of a vector's weights, moved to bit `to` of each byte.
  template <BitField Field>
  HOTROW_INLINE typename V::I field(uint32_t first, uint32_t to) const {
    const auto at = [&](uint32_t weight) {
      return block(weight / format.weights) + Field.byte(weight % format.weights);
    };
    const auto move = [&](uint32_t run) {
      return static_cast<int>(Field.shift((first + 16 * run) % format.weights) - to);
    };
    const uint32_t last = first + vector_weights - 32;
    if constexpr (Field.span == 1 && Field.bits == 2) {
      auto pairs = V::bytes_to_ints(at(first));
      pairs |= pairs << 12;
      return (pairs | pairs << 6) & V::broadcast_byte(3);
    } else if constexpr (Field.span == 8) {
      return V::split_nibbles(at(first));
    } else if constexpr (Field.span == 1) {
      return V::bytes_of_bits(load_unaligned<uint32_t>(at(first)), load_unaligned<uint32_t>(at(last)),
                              static_cast<int8_t>(1 << to));
    } else if constexpr (Field.bits == 8) {
      return V::load_pieces(at(first), at(last));
    } else {
      const auto spans = V::template load_spans<Field.span>(at(first), at(last));
      return V::shift_runs(spans, move(0), move(1), move(2), move(3)) &
             V::broadcast_byte(static_cast<int8_t>(Field.mask() << to));
    }
  }

  // The power of three for each two weights.
  static constexpr auto trit_powers = [] {
    struct {
      uint16_t words[chunk_weights / 2];
    } powers{};
    for (uint32_t i = 0; i < chunk_weights / 2; ++i) powers.words[i] = trit_place(2 * i).power;
    return powers;
  }();

  // The bytes that hold the digits of 32 weights.
  HOTROW_INLINE __m256i trit_bytes(uint32_t first) const {
    const std::byte *low = data_ + trit_place(first).byte, *high = data_ + trit_place(first + 16).byte;
    if (first < 160) return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(low));
    const __m256i twice = _mm256_broadcastsi128_si256(V::load_128(low));
    return high == low ? twice : _mm256_blend_epi32(twice, _mm256_set1_epi32(load_unaligned<int32_t>(high)), 0xF0);
  }

  // In the high byte of a word, a product wraps as the format's does, and the high half of its triple is the digit.
  HOTROW_INLINE typename V::I trits(uint32_t first) const {
    const auto stored = V::join(trit_bytes(first), trit_bytes(first + vector_weights - 32));
    const auto powers = V::load_ints(trit_powers.words + first / 2, V::lanes), high = V::broadcast_word(0xFF00);
    const auto digit = [&](typename V::I words) {
      return V::multiply_words_high(V::multiply_words(words & high, powers), V::broadcast_word(3));
    };
    return digit(stored << 8) | digit(stored) << 8;
  }

  const std::byte* data_;
  size_t last_block_;
};

}  // namespace
}  // namespace hotrow::cpu
