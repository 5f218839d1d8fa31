#pragma once

#include "cpu/kernels/vector_common.h"

namespace hotrow::cpu {
namespace {

struct Avx512 {
  using F = __m512;
  using I = __m512i;
  static constexpr size_t lanes = 16, registers = 32;
  static constexpr size_t tile_vectors = 4, dense_uses = 6, block_panels = 2;
  static constexpr bool vnni = true;

  static __mmask16 first(size_t count) { return static_cast<__mmask16>((1U << count) - 1); }
  static __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
  static __m256i load_256(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

  static F zero() { return _mm512_setzero_ps(); }
  static F broadcast(float value) { return _mm512_set1_ps(value); }
  static F load(const float* from, size_t count = lanes) {
    return count == lanes ? _mm512_loadu_ps(from) : _mm512_maskz_loadu_ps(first(count), from);
  }
  static void store(float* to, F values, size_t count = lanes) {
    count == lanes ? _mm512_storeu_ps(to, values) : _mm512_mask_storeu_ps(to, first(count), values);
  }
  static F widen(const float* from) { return load(from); }
  static F widen(const Half* from) { return _mm512_cvtph_ps(load_256(from)); }
  static F widen(const BFloat* from) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_256(from)), 16));
  }
  static F widen(const Fp8* from) {
    const __m256i fields = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_128(from)), 7) & _mm256_set1_epi16(~0x4000);
    return _mm512_cvtph_ps(fields | (_mm256_add_epi16(fields, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000))) *
           256;
  }
  static I widen_signed(const uint8_t* from) { return _mm512_cvtepi8_epi32(load_128(from)); }
  static I signed_nibbles(I bytes, bool high) {
    return high ? _mm512_srai_epi32(bytes, 4) : _mm512_srai_epi32(_mm512_slli_epi32(bytes, 28), 28);
  }
  static void store_halves(Half* to, F values) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  static F fma(F a, F b, F sum) { return _mm512_fmadd_ps(a, b, sum); }
  static F max(F a, F b) { return _mm512_max_ps(a, b); }
  static F min(F a, F b) { return _mm512_min_ps(a, b); }
  static F abs(F values) { return _mm512_abs_ps(values); }
  static float sum(F values) { return _mm512_reduce_add_ps(values); }
  static float largest(F values) { return _mm512_reduce_max_ps(values); }
  static I round(F values) { return _mm512_cvtps_epi32(values); }
  static F to_floats(I values) { return _mm512_cvtepi32_ps(values); }
  static F power_of_two(I exponents) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(add_ints(exponents, broadcast_int(127)), 23));
  }
  static F hadamard(F x) {
    const auto stage = [&](F partner, __mmask16 upper) { x = _mm512_mask_sub_ps(x + partner, upper, partner, x); };
    stage(_mm512_permute_ps(x, 0xB1), 0xAAAA);
    stage(_mm512_permute_ps(x, 0x4E), 0xCCCC);
    stage(_mm512_shuffle_f32x4(x, x, 0xB1), 0xF0F0);
    stage(_mm512_shuffle_f32x4(x, x, 0x4E), 0xFF00);
    return x;
  }

  static uint32_t not_below(F values, F limit) { return _mm512_cmp_ps_mask(values, limit, _CMP_NLT_UQ); }
  static F keep(uint32_t mask, F values) { return _mm512_maskz_mov_ps(static_cast<__mmask16>(mask), values); }
  // Compresses in registers: the form that stores is microcoded on Zen 4.
  static void compress(uint32_t mask, uint32_t first_row, F values, uint32_t* rows, float* kept) {
    const I numbers = add_ints(broadcast_int(static_cast<int32_t>(first_row)),
                               _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
    _mm512_storeu_si512(rows, _mm512_maskz_compress_epi32(static_cast<__mmask16>(mask), numbers));
    store(kept, _mm512_maskz_compress_ps(static_cast<__mmask16>(mask), values));
  }

  static I broadcast_int(int32_t value) { return _mm512_set1_epi32(value); }
  static I broadcast_byte(int8_t value) { return _mm512_set1_epi8(value); }
  static I load_ints(const void* from, size_t count) {
    return count == lanes ? _mm512_loadu_si512(from) : _mm512_maskz_loadu_epi32(first(count), from);
  }
  template <uint32_t Bits>
  static I load_rings(const uint8_t* from, size_t count) {
    if (Bits == 4) return load_ints(from, count);
    constexpr int n = Bits;
    const I words =
        Bits == 2 && count == lanes ? _mm512_castsi256_si512(load_256(from)) : load_ints(from, count * Bits / 4);
    return _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 1, 2, 0, n, n + 1, n + 2, 0, 2 * n, 2 * n + 1, 2 * n + 2, 0,
                                                      3 * n, 3 * n + 1, 3 * n + 2, 0),
                                    words);
  }
  static void store_ints(void* to, I values, size_t count) {
    count == lanes ? _mm512_storeu_si512(to, values) : _mm512_mask_storeu_epi32(to, first(count), values);
  }
  static void store_as_bytes(int8_t* to, I values) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtsepi32_epi8(values));
  }
  static I add_ints(I a, I b) { return _mm512_add_epi32(a, b); }
  static I shift_ints_left(I x, I bits) { return _mm512_sllv_epi32(x, bits); }
  static I add_bytes(I a, I b) { return _mm512_add_epi8(a, b); }
  static int32_t sum_ints(I x) {  // unlike GCC's reduce intrinsic, this may wrap
    x = add_ints(x, _mm512_shuffle_i32x4(x, x, 0x4E));
    x = add_ints(x, _mm512_shuffle_i32x4(x, x, 0xB1));
    x = add_ints(x, _mm512_shuffle_epi32(x, _MM_PERM_BADC));
    return _mm512_cvtsi512_si32(add_ints(x, _mm512_shuffle_epi32(x, _MM_PERM_CDAB)));
  }

  static I zip_low_bytes(I a, I b) { return _mm512_unpacklo_epi8(a, b); }
  static I zip_high_bytes(I a, I b) { return _mm512_unpackhi_epi8(a, b); }
  static I zip_low_pairs(I a, I b) { return _mm512_unpacklo_epi16(a, b); }
  static I zip_high_pairs(I a, I b) { return _mm512_unpackhi_epi16(a, b); }
  static I byte_table(const int8_t* entries) { return _mm512_broadcast_i32x4(load_128(entries)); }
  static I look_up(I table, I indices) { return _mm512_shuffle_epi8(table, indices); }
  static I low_nibbles(I bytes) { return bytes & broadcast_byte(15); }
  static I high_nibbles(I bytes) { return low_nibbles(_mm512_srli_epi16(bytes, 4)); }
  static I halve_bytes(I bytes) { return _mm512_srli_epi16(bytes, 1) & broadcast_byte(127); }
  static I clamp_bytes(I bytes, I low, I high) { return _mm512_min_epu8(_mm512_max_epu8(bytes, low), high); }
  // In each 16 bytes, moves every word up by one, and the last to the front.
  static I turn_words(I x) { return _mm512_shuffle_epi32(x, _MM_PERM_CBAD); }
  // With the intrinsic, GCC copies every accumulator in and out of a loop's registers.
  static I dot(I sum, I unsigned_bytes, I signed_bytes) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
  }
  static I dot_pair(I sum, const I (&unsigned_bytes)[2], const I (&signed_bytes)[2]) {
    return dot(dot(sum, unsigned_bytes[0], signed_bytes[0]), unsigned_bytes[1], signed_bytes[1]);
  }

  // The rest is explained in avx2.h. Here a run has 32 bits, and a vector of weights is two pieces of 32.
  static constexpr size_t run_length(uint32_t /*bits*/) { return 8; }
  template <uint32_t Bits>
  static I add_to_run(I run, I levels, I x) {
    return dot(run, levels, x);
  }
  template <uint32_t Bits>
  static I end_run(I run) {
    return run;
  }
  static F widen_levels(const uint8_t* from) { return to_floats(_mm512_cvtepu8_epi32(load_128(from))); }

  static I load_pieces(const void* first, const void* last) { return join(load_256(first), load_256(last)); }
  template <uint32_t Span>
  static I load_spans(const void* first, const void* last) {
    if (Span == 16) return _mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(load_128(first)), 0xFF00, load_128(last));
    return Span == 32 ? _mm512_broadcast_i64x4(load_256(first)) : load_ints(first, lanes);
  }
  static I bytes_of_bits(uint32_t first, uint32_t last, int8_t value) {
    return _mm512_maskz_mov_epi8(first | uint64_t{last} << 32, broadcast_byte(value));
  }
  static I by_runs(int a, int b, int c, int d) {
    return _mm512_setr_epi32(a, a, a, a, b, b, b, b, c, c, c, c, d, d, d, d);
  }
  static I shift_runs(I x, int a, int b, int c, int d) {
    return (a | b | c | d) == 0 ? x : _mm512_rorv_epi32(x, by_runs(a & 31, b & 31, c & 31, d & 31));
  }
  template <size_t Group>
  static F spread(__m256 values, size_t first) {
    const auto a = static_cast<int>(first);
    const I groups = Group == 16 ? by_runs(a, a + 1, a + 2, a + 3) : by_runs(a, a, a + 1, a + 1);
    return _mm512_permutexvar_ps(groups, _mm512_castps256_ps512(values));
  }
  static F from_eight(__m256 values) { return _mm512_zextps256_ps512(values); }
  static I join(__m256i first, __m256i last) { return _mm512_inserti64x4(_mm512_castsi256_si512(first), last, 1); }
  static I bytes_to_ints(const void* from) { return _mm512_cvtepu8_epi32(load_128(from)); }
  static I bytes_to_words(const void* from) { return _mm512_cvtepu8_epi16(load_256(from)); }
  static I split_nibbles(const void* from) {
    const I twice =
        _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 0, 1, 1, 2, 2, 3, 3), _mm512_castsi256_si512(load_256(from)));
    return low_nibbles(_mm512_srlv_epi64(twice, _mm512_setr_epi64(0, 4, 0, 4, 0, 4, 0, 4)));
  }

  static I broadcast_word(uint32_t value) { return _mm512_set1_epi16(static_cast<int16_t>(value)); }
  static I shift_words_right(I words, int bits) { return _mm512_srli_epi16(words, bits); }
  static I multiply_words(I a, I b) { return _mm512_mullo_epi16(a, b); }
  static I multiply_words_high(I a, I b) { return _mm512_mulhi_epu16(a, b); }
  static I add_words(I a, I b) { return _mm512_adds_epi16(a, b); }
  static I subtract_words(I a, I b) { return _mm512_subs_epi16(a, b); }
  static I min_words(I a, I b) { return _mm512_min_epi16(a, b); }
  static I multiply_signed_words_high(I a, I b) { return _mm512_mulhi_epi16(a, b); }
  static void store_high_bytes(void* to, I words) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtepi16_epi8(shift_words_right(words, 8)));
  }
  template <int Step>
  static I add_where(I bytes, const void* bits) {
    __mmask64 mask;
    __builtin_memcpy(&mask, bits, sizeof mask);
    return _mm512_mask_add_epi8(bytes, mask, bytes, broadcast_byte(Step));
  }

  static constexpr size_t permuted_entries = 512;
  // table[index] for each word. A permutation serves 64 entries, and leaves the indices that its mask excludes.
  template <size_t Entries>
  HOTROW_INLINE static I permute_words(const uint16_t* table, I indices) {
    const __mmask32 upper = _mm512_test_epi16_mask(indices, broadcast_word(Entries / 2));
    if constexpr (Entries == 128) {
      const auto part = [&](size_t i) { return _mm512_load_si512(table + 32 * i); };
      const I half_done = _mm512_mask2_permutex2var_epi16(part(2), indices, upper, part(3));
      return _mm512_mask2_permutex2var_epi16(part(0), half_done, _knot_mask32(upper), part(1));
    } else {
      return _mm512_mask_blend_epi16(upper, permute_words<Entries / 2>(table, indices),
                                     permute_words<Entries / 2>(table + Entries / 2, indices));
    }
  }
  // A byte for each code of the words from `first` on. A word has `Codes` of them, the even ones in its low byte.
  template <uint32_t Codes>
  HOTROW_INLINE static I spread_codes(I words, size_t first) {
    constexpr uint32_t bits = 16 / Codes;
    static constexpr auto plan = [] {
      struct {
        uint16_t words[32 * Codes / 2];
        uint16_t shifts[32];
      } made{};
      for (uint32_t i = 0; i < 32 * Codes / 2; ++i) made.words[i] = i / (Codes / 2);
      for (uint32_t i = 0; i < 32; ++i) made.shifts[i] = i % (Codes / 2) * bits;
      return made;
    }();
    const I copies = _mm512_permutexvar_epi16(load_ints(plan.words + first * Codes / 2, lanes), words);
    return _mm512_srlv_epi16(copies, load_ints(plan.shifts, lanes)) & broadcast_byte((1 << bits) - 1);
  }
};

}  // namespace
}  // namespace hotrow::cpu
