#pragma once

#include "cpu/kernels/vector_common.h"

namespace hotrow::cpu {
namespace {

// For each 8-bit mask, the positions of its set bits, one to a byte.
constexpr auto set_bits = [] {
  struct {
    uint64_t positions[256];
  } table{};
  for (uint64_t mask = 0; mask < 256; ++mask) {
    for (uint64_t bit = 8; bit-- > 0;) {
      if ((mask >> bit & 1) != 0) table.positions[mask] = table.positions[mask] << 8 | bit;
    }
  }
  return table;
}();

struct Avx2 {
  using F = __m256;
  using I = __m256i;
  static constexpr size_t lanes = 8, registers = 16;
  static constexpr size_t tile_vectors = 2, dense_uses = 3, block_panels = 1;
  static constexpr bool vnni = false;

  static I first(size_t count) {
    return _mm256_cmpgt_epi32(broadcast_int(static_cast<int32_t>(count)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }
  static __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

  static F zero() { return _mm256_setzero_ps(); }
  static F broadcast(float value) { return _mm256_set1_ps(value); }
  static F load(const float* from, size_t count = lanes) {
    return count == lanes ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first(count));
  }
  static void store(float* to, F values, size_t count = lanes) {
    count == lanes ? _mm256_storeu_ps(to, values) : _mm256_maskstore_ps(to, first(count), values);
  }
  static F widen(const float* from) { return load(from); }
  static F widen(const Half* from) { return _mm256_cvtph_ps(load_128(from)); }
  static F widen(const BFloat* from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(from)), 16));
  }
  // Moved into a 16-bit float's fields, an FP8 is a 256th of its value. Only its NaN carries into the exponent's top
  // bit.
  static F widen(const Fp8* from) {
    const __m128i fields = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7) & _mm_set1_epi16(~0x4000);
    return _mm256_cvtph_ps(fields | (_mm_add_epi16(fields, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000))) * 256;
  }
  static I widen_signed(const uint8_t* from) {
    return _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
  }
  // Of what widen_signed() gives.
  static I signed_nibbles(I bytes, bool high) {
    return high ? _mm256_srai_epi32(bytes, 4) : _mm256_srai_epi32(_mm256_slli_epi32(bytes, 28), 28);
  }
  static void store_halves(Half* to, F values) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  static F fma(F a, F b, F sum) { return _mm256_fmadd_ps(a, b, sum); }
  static F max(F a, F b) { return _mm256_max_ps(a, b); }
  static F min(F a, F b) { return _mm256_min_ps(a, b); }
  static F abs(F values) { return _mm256_andnot_ps(broadcast(-0.F), values); }
  template <class Combine>
  static float reduce(F x, Combine combine) {
    x = combine(x, _mm256_permute2f128_ps(x, x, 1));
    x = combine(x, _mm256_permute_ps(x, 0x4E));
    return _mm256_cvtss_f32(combine(x, _mm256_permute_ps(x, 0xB1)));
  }
  static float sum(F values) {
    return reduce(values, [](F a, F b) { return a + b; });
  }
  static float largest(F values) {
    return reduce(values, [](F a, F b) { return max(a, b); });
  }
  static I round(F values) { return _mm256_cvtps_epi32(values); }
  static F to_floats(I values) { return _mm256_cvtepi32_ps(values); }
  static F power_of_two(I exponents) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(add_ints(exponents, broadcast_int(127)), 23));
  }
  static F hadamard(F x) {
    x = fma(x, _mm256_setr_ps(1, -1, 1, -1, 1, -1, 1, -1), _mm256_permute_ps(x, 0xB1));
    x = fma(x, _mm256_setr_ps(1, 1, -1, -1, 1, 1, -1, -1), _mm256_permute_ps(x, 0x4E));
    return fma(x, _mm256_setr_ps(1, 1, 1, 1, -1, -1, -1, -1), _mm256_permute2f128_ps(x, x, 1));
  }

  static uint32_t not_below(F values, F limit) {
    return static_cast<uint32_t>(_mm256_movemask_ps(_mm256_cmp_ps(values, limit, _CMP_NLT_UQ)));
  }
  static F keep(uint32_t mask, F values) {
    const I bits = _mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128);
    const I kept = _mm256_cmpeq_epi32(broadcast_int(static_cast<int32_t>(mask)) & bits, bits);
    return _mm256_and_ps(_mm256_castsi256_ps(kept), values);
  }
  static void compress(uint32_t mask, uint32_t first_row, F values, uint32_t* rows, float* kept) {
    const I order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(static_cast<int64_t>(set_bits.positions[mask])));
    store_ints(rows, add_ints(order, broadcast_int(static_cast<int32_t>(first_row))), lanes);
    store(kept, _mm256_permutevar8x32_ps(values, order));
  }

  static I broadcast_int(int32_t value) { return _mm256_set1_epi32(value); }
  static I broadcast_byte(int8_t value) { return _mm256_set1_epi8(value); }
  // Packed rows are whole vectors of this size, so the count is always `lanes`.
  static I load_ints(const void* from, size_t /*count*/) { return _mm256_loadu_si256(static_cast<const I*>(from)); }
  // Consecutive rings of `Bits` words, each at the start of its own 16 bytes: one for every 4 of `count`.
  template <uint32_t Bits>
  static I load_rings(const uint8_t* from, size_t /*count*/) {
    if (Bits == 4) return load_ints(from, lanes);
    if (Bits == 2) return _mm256_blend_epi32(_mm256_castsi128_si256(load_128(from)), broadcast_pair(from + 8), 0xF0);
    const I overlapping = _mm256_inserti128_si256(_mm256_castsi128_si256(load_128(from)), load_128(from + 8), 1);
    return _mm256_castps_si256(
        _mm256_permutevar_ps(_mm256_castsi256_ps(overlapping), _mm256_setr_epi32(0, 1, 2, 3, 1, 2, 3, 0)));
  }
  static I broadcast_pair(const void* words) { return _mm256_broadcastq_epi64(_mm_loadu_si64(words)); }
  static void store_ints(void* to, I values, size_t /*count*/) { _mm256_storeu_si256(static_cast<I*>(to), values); }
  static void store_as_bytes(int8_t* to, I values) {
    const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(words, words));
  }
  static I add_ints(I a, I b) { return _mm256_add_epi32(a, b); }
  static I shift_ints_left(I x, I bits) { return _mm256_sllv_epi32(x, bits); }
  static I add_bytes(I a, I b) { return _mm256_add_epi8(a, b); }
  static int32_t sum_ints(I x) {
    x = add_ints(x, _mm256_permute2x128_si256(x, x, 1));
    x = add_ints(x, _mm256_shuffle_epi32(x, 0x4E));
    return _mm_cvtsi128_si32(_mm256_castsi256_si128(add_ints(x, _mm256_shuffle_epi32(x, 0xB1))));
  }

  static I zip_low_bytes(I a, I b) { return _mm256_unpacklo_epi8(a, b); }
  static I zip_high_bytes(I a, I b) { return _mm256_unpackhi_epi8(a, b); }
  static I zip_low_pairs(I a, I b) { return _mm256_unpacklo_epi16(a, b); }
  static I zip_high_pairs(I a, I b) { return _mm256_unpackhi_epi16(a, b); }
  static I byte_table(const int8_t* entries) { return _mm256_broadcastsi128_si256(load_128(entries)); }
  static I look_up(I table, I indices) { return _mm256_shuffle_epi8(table, indices); }
  static I low_nibbles(I bytes) { return bytes & broadcast_byte(15); }
  static I high_nibbles(I bytes) { return low_nibbles(_mm256_srli_epi16(bytes, 4)); }
  static I halve_bytes(I bytes) { return _mm256_srli_epi16(bytes, 1) & broadcast_byte(127); }
  static I clamp_bytes(I bytes, I low, I high) { return _mm256_min_epu8(_mm256_max_epu8(bytes, low), high); }
  // In each 16 bytes, moves every word up by one, and the last to the front.
  static I turn_words(I x) { return _mm256_shuffle_epi32(x, 0x93); }
  // The unsigned bytes are below 128, so maddubs cannot saturate. The empty asm stops GCC from postponing the
  // additions of an unrolled loop, which spills every product.
  static I dot(I sum, I unsigned_bytes, I signed_bytes) {
    sum = add_ints(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(unsigned_bytes, signed_bytes), _mm256_set1_epi16(1)));
    asm("" : "+x"(sum));
    return sum;
  }
  // Two at once, of unsigned bytes below 64.
  static I dot_pair(I sum, const I (&unsigned_bytes)[2], const I (&signed_bytes)[2]) {
    const I pairs = _mm256_add_epi16(_mm256_maddubs_epi16(unsigned_bytes[0], signed_bytes[0]),
                                     _mm256_maddubs_epi16(unsigned_bytes[1], signed_bytes[1]));
    return add_ints(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }

  // A run adds the products of levels of `bits` with int8 in 16 bits, for as many steps as cannot overflow.
  // Levels of 8 bits are signed.
  static constexpr size_t run_length(uint32_t bits) { return bits == 8 ? 8 : size_t{128} >> bits; }
  template <uint32_t Bits>
  static I add_to_run(I run, I levels, I x) {
    if (Bits == 8) return dot(run, _mm256_abs_epi8(levels), _mm256_sign_epi8(x, levels));
    asm("vpaddw %1, %0, %0" : "+x"(run) : "x"(_mm256_maddubs_epi16(levels, x)));  // or GCC copies each sum
    return run;
  }
  template <uint32_t Bits>
  static I end_run(I run) {
    return Bits == 8 ? run : _mm256_madd_epi16(run, _mm256_set1_epi16(1));
  }
  // The empty asm is as in dot().
  static I add_run(I total, I short_run) {
    total = add_ints(total, end_run<0>(short_run));
    asm("" : "+x"(total));
    return total;
  }
  // Each lane gets the two 16-bit sums of the signed bytes in its run of 2, 4 or 8 lanes.
  static I run_sums(I bytes, size_t run) {
    I sums = _mm256_maddubs_epi16(broadcast_byte(1), bytes);
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xB1));
    if (run >= 4) sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4E));
    return run < 8 ? sums : _mm256_add_epi16(sums, _mm256_permute2x128_si256(sums, sums, 1));
  }
  static I abs_bytes(I bytes) { return _mm256_abs_epi8(bytes); }
  static I max_words(I a, I b) { return _mm256_max_epi16(a, b); }
  static bool any_word_over(I words, int limit) {
    return _mm256_movemask_epi8(_mm256_cmpgt_epi16(words, broadcast_word(limit))) != 0;
  }
  static F widen_levels(const uint8_t* from) { return to_floats(widen_signed(from)); }

  // A vector of weights is one piece of 32 here, so `first` and `last` are the same.
  static I load_pieces(const void* first, const void* /*last*/) { return load_ints(first, lanes); }
  template <uint32_t Span>
  static I load_spans(const void* first, const void* /*last*/) {
    return Span == 16 ? _mm256_broadcastsi128_si256(load_128(first)) : load_ints(first, lanes);
  }
  // From 32 bits in every lane, byte i keeps bit i, at bit i % 8.
  static I own_bits(I lanes_of_bits) {
    constexpr int64_t ones = 0x0101010101010101;
    return look_up(lanes_of_bits, _mm256_setr_epi64x(0, ones, 2 * ones, 3 * ones)) & bit_of_each_byte();
  }
  static I bit_of_each_byte() { return _mm256_set1_epi64x(static_cast<int64_t>(0x8040201008040201)); }
  static I bytes_of_bits(uint32_t first, uint32_t /*last*/, int8_t value) {
    return _mm256_cmpeq_epi8(own_bits(broadcast_int(static_cast<int32_t>(first))), bit_of_each_byte()) &
           broadcast_byte(value);
  }
  // Moves the bits of each 16 bytes right, or left if negative.
  static I shift_runs(I x, int a, int b, int /*c*/, int /*d*/) {
    if (a != b) return _mm256_srlv_epi32(x, _mm256_setr_epi32(a, a, a, a, b, b, b, b));
    return a > 0 ? _mm256_srli_epi32(x, a) : a < 0 ? _mm256_slli_epi32(x, -a) : x;
  }
  // Gives each lane, which sums four weights, the value of its group, counting from `first`.
  // It goes through memory, from which a broadcast is free: on Zen 3 a permutation costs as much as four additions.
  template <size_t Group>
  static F spread(const __m256& values, size_t first) {
    const auto broadcast_at = [&](size_t index) {
      F all;
      asm("vbroadcastss %1, %0" : "=x"(all) : "m"(reinterpret_cast<const float*>(&values)[index]));
      return all;
    };
    return Group == 16 ? _mm256_blend_ps(broadcast_at(first), broadcast_at(first + 1), 0xF0) : broadcast_at(first);
  }
  static F from_eight(__m256 values) { return values; }
  static I join(__m256i first, __m256i /*last*/) { return first; }
  static I bytes_to_ints(const void* from) { return _mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
  static I bytes_to_words(const void* from) { return _mm256_cvtepu8_epi16(load_128(from)); }
  // Of each 8 bytes, the low nibbles and then the high ones.
  static I split_nibbles(const void* from) {
    const I twice = _mm256_permute4x64_epi64(_mm256_castsi128_si256(load_128(from)), 0x50);
    return low_nibbles(_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 4, 0, 4)));
  }

  // Words have 16 bits and no sign.
  static I broadcast_word(uint32_t value) { return _mm256_set1_epi16(static_cast<int16_t>(value)); }
  static I shift_words_right(I words, int bits) { return _mm256_srli_epi16(words, bits); }
  static I multiply_words(I a, I b) { return _mm256_mullo_epi16(a, b); }
  static I multiply_words_high(I a, I b) { return _mm256_mulhi_epu16(a, b); }
  // These have signs, and the first two saturate.
  static I add_words(I a, I b) { return _mm256_adds_epi16(a, b); }
  static I subtract_words(I a, I b) { return _mm256_subs_epi16(a, b); }
  static I min_words(I a, I b) { return _mm256_min_epi16(a, b); }
  static I multiply_signed_words_high(I a, I b) { return _mm256_mulhi_epi16(a, b); }
  static void store_high_bytes(void* to, I words) {
    const I low = shift_words_right(words, 8);
    _mm_storeu_si128(static_cast<__m128i*>(to),
                     _mm_packus_epi16(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
  }
  // Adds `Step` to each byte whose bit is set at `bits`.
  template <int Step>
  static I add_where(I bytes, const void* bits) {
    static_assert(Step == 1);
    return add_bytes(bytes,
                     _mm256_min_epu8(own_bits(_mm256_broadcastd_epi32(_mm_loadu_si32(bits))), broadcast_byte(1)));
  }
  // The largest codebook that is looked up in registers.
  static constexpr size_t permuted_entries = 0;
};

}  // namespace
}  // namespace hotrow::cpu
