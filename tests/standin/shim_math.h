#pragma once

// CUDA's arithmetic intrinsics, for compiling kernels as C++. Approximate ones are exact here.

#include <math.h>

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "runtime/weights/fp8.h"
#include "tests/standin/cost.h"

#ifdef __SSE4_1__
#include <smmintrin.h>
#endif

template <class A, class B>
constexpr auto min(A a, B b) {
  using T = std::common_type_t<A, B>;
  return static_cast<T>(a) < static_cast<T>(b) || std::isnan(b) ? static_cast<T>(a) : static_cast<T>(b);
}
template <class A, class B>
constexpr auto max(A a, B b) {
  using T = std::common_type_t<A, B>;
  return static_cast<T>(a) > static_cast<T>(b) || std::isnan(b) ? static_cast<T>(a) : static_cast<T>(b);
}

// The C library declares these names for its own use.
#define __expf(x) expf(x)
#define __logf(x) logf(x)
#define __log2f(x) log2f(x)
#define __powf(x, y) powf(x, y)
#define __sinf(x) sinf(x)
#define __cosf(x) cosf(x)
#define __sincosf(x, sine, cosine) sincosf(x, sine, cosine)
#define rsqrtf(x) (1.0F / sqrtf(x))
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __int2float_rn(int x) { return static_cast<float>(x); }

// Saturates, and takes NaN to 0.
inline int __float2int_rn(float x) {
  if (fabsf(x) < 0x1p31F) return static_cast<int>(rintf(x));
  if (std::isnan(x)) return 0;
  return x > 0 ? std::numeric_limits<int>::max() : std::numeric_limits<int>::min();
}
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }

inline int __popc(unsigned x) { return std::popcount(x); }
inline int __clz(int x) { return std::countl_zero(static_cast<unsigned>(x)); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }

inline int __dp4a(int a, int b, int sum) {
  ++hotrow::standin::tally.instructions;
  unsigned total = sum;  // wraps, as the instruction does
#ifdef __SSE4_1__
  const __m128i pairs =
      _mm_madd_epi16(_mm_cvtepi8_epi16(_mm_cvtsi32_si128(a)), _mm_cvtepi8_epi16(_mm_cvtsi32_si128(b)));
  total += _mm_cvtsi128_si32(_mm_add_epi32(pairs, _mm_srli_epi64(pairs, 32)));
#else
  for (int shift = 0; shift < 32; shift += 8)
    total += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
#endif
  return static_cast<int>(total);
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  ++hotrow::standin::tally.instructions;
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xff) * (b >> shift & 0xff);
  return sum;
}

// The counterparts of gpu/kernels/device.h.
namespace hotrow::gpu {

inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
#ifdef __SSE4_1__
  const __m128i values = _mm_cvtsi64_si128(static_cast<int64_t>(bytes));
  const __m128i values_then_signs = _mm_unpacklo_epi64(values, _mm_cmplt_epi8(values, _mm_setzero_si128()));
  const __m128i packed = _mm_cvtsi32_si128(static_cast<int>(selector));
  const __m128i nibbles = _mm_and_si128(_mm_unpacklo_epi8(packed, _mm_srli_epi16(packed, 4)), _mm_set1_epi8(15));
  return _mm_cvtsi128_si32(_mm_shuffle_epi8(values_then_signs, nibbles));
#else
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t nibble = selector >> 4 * i;
    const uint32_t byte = bytes >> 8 * (nibble & 7) & 0xff;
    result |= ((nibble & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
#endif
}

// Shifted into a float's fields, a half is its value times 2^-112, subnormals included.
inline float half_to_float(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = (bits & 0x7fffU) << 13;
  if ((bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | 0x7f800000 | magnitude);
  return __uint_as_float(sign | magnitude) * 0x1p112F;
}

inline uint16_t float_to_half(float value) {
  if (std::isnan(value)) return 0x7fff;
  const uint32_t sign = __float_as_uint(value) >> 16 & 0x8000;
  const float magnitude = fabsf(value);
  if (magnitude >= 65520) return sign | 0x7c00;
  if (magnitude < 0x1p-14F) return sign | __float2int_rn(magnitude * 0x1p24F);
  const uint32_t bits = __float_as_uint(magnitude * 0x1p-112F);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline uint32_t to_half_pair(float low, float high) { return float_to_half(low) | uint32_t{float_to_half(high)} << 16; }

inline uint32_t to_bfloat_pair(float low, float high) {
  const auto rounded = [](float value) {
    const uint32_t bits = __float_as_uint(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}

inline uint32_t to_fp8_pair(float low, float high) { return float_to_fp8(low) | float_to_fp8(high) << 8; }

}  // namespace hotrow::gpu

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  return hotrow::gpu::prmt(low, high, selector & 0x7777);
}
