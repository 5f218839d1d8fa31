#pragma once

#include <type_traits>

#include "cpu/kernels/vector_blocks.h"
#include "runtime/weights/codebooks.h"

// Reads a chunk of a codebook type into vectors, by its description alone (runtime/weights/codebooks.h).
namespace hotrow::cpu {
namespace {

// A codebook for permutations: 16 bits an entry, with the even weights' codes in the low byte.
template <CodebookName Name>
constexpr auto word_codebook = tabulate<Name, uint16_t>([](uint32_t weight, uint32_t code) {
  return code << (weight % 2 * 8 + weight / 2 * 16 / codebook_of(Name).weights);
});

// A codebook for loads: twice the code, in a byte for each weight.
template <CodebookName Name>
constexpr auto byte_codebook = tabulate<Name, std::conditional_t<codebook_of(Name).weights == 8, uint64_t, uint32_t>>(
    [](uint32_t weight, uint64_t code) { return 2 * code << 8 * weight; });

// How a vector of 16-bit words takes its items, from item `First` on, out of a block of `BlockBytes`.
template <PackedItems Items, uint32_t First, uint32_t Words, uint32_t BlockBytes>
struct ItemPlan {
  static constexpr uint32_t first_byte = Items.bit(First) / 8;
  static constexpr uint32_t span = (Items.bit(First + Words - 1) + Items.bits + 7) / 8 - first_byte;
  static constexpr uint32_t loaded = span <= 16 ? 16 : span <= 32 ? 32 : 64;
  static constexpr uint32_t start = first_byte + loaded <= BlockBytes ? first_byte : BlockBytes - loaded;

  static constexpr auto words = [] {
    struct {
      uint16_t bytes[Words];    // for a shuffle: the two that hold the item
      uint16_t factors[Words];  // move it to bit 8
    } plan{};
    for (uint32_t i = 0; i < Words; ++i) {
      const uint32_t bit = Items.bit(First + i), byte = (bit / 8 - start) % 16;
      plan.bytes[i] = byte | (byte + 1) << 8;
      plan.factors[i] = 256 >> bit % 8;
    }
    return plan;
  }();
};

// The first of two passes over a block: its entries, or their indices, and its sign bits. Together the passes are too
// long a chain for a CPU to overlap one block with the next, so several blocks take this one before any takes the
// second.
template <class V, WeightType Type>
class FoundEntries {
  static constexpr CodebookFormat layout = codebook_format_of(Type);
  static constexpr Codebook book = codebook_of(layout.name);
  static constexpr uint32_t entries = chunk_weights / book.weights, words = 2 * V::lanes, vector_weights = 4 * V::lanes;
  static constexpr bool indices_in_place = layout.indices.bits == 8 && layout.high_indices.bits == 0;

 public:
  static constexpr bool by_permutation = book.entries <= V::permuted_entries;

  HOTROW_INLINE void find(const std::byte* data) {
    find_entries<0>(data);
    if constexpr (!layout.signs.are_plain_bytes()) find_signs<0>(data);
  }

  // A byte for each of a vector's weights: its code, doubled unless by_permutation.
  HOTROW_INLINE typename V::I codes(const std::byte* data, size_t vector) const {
    const size_t first = vector * vector_weights / book.weights;
    if constexpr (by_permutation) {
      return V::template spread_codes<book.weights>(V::load_ints(found_ + first / words * words, V::lanes),
                                                    first % words);
    } else {
      return V::join(load_entries(data, first), load_entries(data, first + (vector_weights - 32) / book.weights));
    }
  }

  // A bit for each of a vector's weights.
  HOTROW_INLINE const void* signs(const std::byte* data, size_t vector) const {
    const size_t first = vector * vector_weights / 8;
    if constexpr (layout.signs.are_plain_bytes()) return data + layout.signs.bit(first) / 8;
    return signs_ + first;
  }

 private:
  // The items from `First` on, each in the high byte of a word.
  template <PackedItems Items, uint32_t First>
  HOTROW_INLINE static typename V::I high_bytes(const std::byte* data) {
    using Plan = ItemPlan<Items, First, words, format_of(Type).bytes>;
    const std::byte* from = data + Plan::start;
    const auto source = Plan::loaded == 16          ? V::byte_table(reinterpret_cast<const int8_t*>(from))
                        : Plan::loaded == 2 * words ? V::load_ints(from, V::lanes)
                                                    : V::template load_spans<16>(from, from + 16);
    const auto pairs = V::look_up(source, V::load_ints(Plan::words.bytes, V::lanes));
    return V::multiply_words(pairs, V::load_ints(Plan::words.factors, V::lanes)) & V::broadcast_word(Items.mask() << 8);
  }

  template <uint32_t First>
  HOTROW_INLINE static typename V::I indices(const std::byte* data) {
    const std::byte* from = data + layout.indices.bit(First) / 8;
    if constexpr (layout.indices.step == 16) {
      return V::load_ints(from, V::lanes) & V::broadcast_word(layout.indices.mask());
    } else if constexpr (!layout.indices.are_plain_bytes()) {
      return V::shift_words_right(high_bytes<layout.indices, First>(data), 8);
    } else if constexpr (layout.high_indices.bits > 0) {
      return V::bytes_to_words(from) | high_bytes<layout.high_indices, First>(data);
    } else {
      return V::bytes_to_words(from);
    }
  }

  template <uint32_t First>
  HOTROW_INLINE void find_entries(const std::byte* data) {
    if constexpr (by_permutation) {
      const auto codes =
          V::template permute_words<book.entries>(word_codebook<layout.name>.entries, indices<First>(data));
      V::store_ints(found_ + First, codes, V::lanes);
    } else if constexpr (!indices_in_place) {
      V::store_ints(found_ + First, indices<First>(data), V::lanes);
    }
    if constexpr (First + words < entries) find_entries<First + words>(data);
  }

  template <uint32_t First>
  HOTROW_INLINE void find_signs(const std::byte* data) {
    auto signs = high_bytes<layout.signs, First>(data);
    if constexpr (layout.signs.bits == 1) {
      signs = V::multiply_words(signs, V::broadcast_word(255));
    } else {
      static constexpr int8_t odd = -128,
                              parities[16] = {0, odd, odd, 0, odd, 0, 0, odd, odd, 0, 0, odd, 0, odd, odd, 0};
      const auto table = V::byte_table(parities);
      signs ^= V::look_up(table, signs) ^ V::look_up(table, V::shift_words_right(signs, 4));
    }
    V::store_high_bytes(signs_ + First, signs);
    if constexpr (First + words < chunk_weights / 8) find_signs<First + words>(data);
  }

  // The entries of 32 weights. Loads and blends are faster than a gather on AMD, and on Intel with its Downfall fix.
  HOTROW_INLINE __m256i load_entries(const std::byte* data, size_t first) const {
    const auto entry = [&](size_t i) __attribute__((always_inline)) {
      const size_t index =
          indices_in_place ? load_unaligned<uint8_t>(data + layout.indices.bit(first + i) / 8) : found_[first + i];
      const void* from = byte_codebook<layout.name>.entries + index;
      return book.weights == 8 ? _mm256_broadcastq_epi64(_mm_loadu_si64(from))
                               : _mm256_broadcastd_epi32(_mm_loadu_si32(from));
    };
    const auto eight = [&](size_t i) __attribute__((always_inline)) {
      return book.weights == 8 ? entry(i) : _mm256_blend_epi32(entry(2 * i), entry(2 * i + 1), 0xAA);
    };
    return _mm256_blend_epi32(_mm256_blend_epi32(eight(0), eight(1), 0xCC),
                              _mm256_blend_epi32(eight(2), eight(3), 0xCC), 0xF0);
  }

  alignas(64) uint16_t found_[entries];  // entries if by_permutation, and otherwise indices
  alignas(32) uint8_t signs_[chunk_weights / 8];
};

// The second pass. It has the interface of a Chunk.
template <class V, WeightType Type>
class CodebookChunk {
  using Entries = FoundEntries<V, Type>;
  static constexpr CodebookFormat layout = codebook_format_of(Type);
  static constexpr Codebook book = codebook_of(layout.name);

 public:
  static constexpr BlockFormat format = format_of(Type);
  static constexpr size_t groups = chunk_weights / format.group, bytes = format.bytes;
  static constexpr size_t vector_weights = 4 * V::lanes, vectors = chunk_weights / vector_weights;
  static constexpr uint32_t bits = book.largest_level() < 16 ? 5 : book.largest_level() < 32 ? 6 : 7;
  static constexpr int offset = 1 << (bits - 1);

  HOTROW_INLINE CodebookChunk(const std::byte* data, const Entries& found) : data_(data), found_(found) {}

  // Level + offset for the weights from vector * vector_weights.
  HOTROW_INLINE typename V::I levels(size_t vector) const {
    const auto codes = V::template add_where<sign_step>(found_.codes(data_, vector), found_.signs(data_, vector));
    return V::look_up(V::byte_table(level_table.levels), codes);
  }

  HOTROW_INLINE GroupScales<groups> scales() const {
    const uint16_t half = layout.scattered_scale ? gather_scale(load_unaligned<uint64_t>(data_ + format.scale_at))
                                                 : load_unaligned<uint16_t>(data_ + format.scale_at);
    const __m256 unit = _mm256_cvtph_ps(_mm_set1_epi16(static_cast<int16_t>(half))) * book.unit;
    GroupScales<groups> out;
    HOTROW_UNROLL
    for (uint32_t i = 0; i < groups / 8; ++i) {
      out.scales[i] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(eight_multipliers(8 * i)), unit + unit, unit);
      out.shifts[i] = out.scales[i] * static_cast<float>(-offset);
    }
    return out;
  }

 private:
  static constexpr int code_step = Entries::by_permutation ? 1 : 2, sign_step = Entries::by_permutation ? 8 : 1;
  static constexpr auto level_table = [] {
    struct {
      int8_t levels[16];
    } table{};
    for (int code = 0; code < 8; ++code) {
      for (int sign = 0; sign < 2; ++sign) {
        table.levels[code * code_step + sign * sign_step] = static_cast<int8_t>(book.level(code, sign) + offset);
      }
    }
    return table;
  }();

  HOTROW_INLINE __m256i eight_multipliers(uint32_t first) const {
    constexpr PackedItems items = layout.multipliers;
    __m256i fields;
    if constexpr (items.bit(8) - items.bit(0) == 32) {
      const auto shift = [&](uint32_t i) { return static_cast<int>(items.bit(i) - items.bit(0)); };
      fields =
          _mm256_srlv_epi32(_mm256_set1_epi32(load_unaligned<int32_t>(data_ + items.bit(first) / 8)),
                            _mm256_setr_epi32(0, shift(1), shift(2), shift(3), shift(4), shift(5), shift(6), shift(7)));
    } else {  // each is in the last byte of its stride
      constexpr uint32_t start = items.first_bit / 8 + 1 - items.stride / 8;
      const auto* from = reinterpret_cast<const __m256i*>(data_ + start);
      if constexpr (items.stride == 16) fields = _mm256_cvtepu16_epi32(V::load_128(from));
      if constexpr (items.stride == 32) fields = _mm256_loadu_si256(from);
      if constexpr (items.stride == 64) {
        const __m256 odd = _mm256_shuffle_ps(_mm256_castsi256_ps(_mm256_loadu_si256(from)),
                                             _mm256_castsi256_ps(_mm256_loadu_si256(from + 1)), 0xDD);
        fields = _mm256_permute4x64_epi64(_mm256_castps_si256(odd), 0xD8);
      }
      fields = _mm256_srli_epi32(fields, (items.first_bit - 8 * start) % 32);
    }
    return fields & _mm256_set1_epi32(items.mask());
  }

  const std::byte* data_;
  const Entries& found_;
};

}  // namespace
}  // namespace hotrow::cpu
