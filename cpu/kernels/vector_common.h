#pragma once

#include <immintrin.h>

#include "cpu/kernels/kernels.h"

// The vector_*.h kernels are written once over a vector type V, and compiled once for each ISA. They sit in an
// unnamed namespace and call no inline library function: the linker could keep the AVX-512 copy of one for everybody.
#define HOTROW_INLINE [[gnu::always_inline]] inline
#define HOTROW_UNROLL _Pragma("GCC unroll 16")

namespace hotrow::cpu {
namespace {

// How far ahead a run of rows is prefetched: what a core reads during one wait for memory. The hardware's prefetcher
// stops at each page, and cannot guess a listed row.
constexpr size_t prefetch_bytes = 8192;

HOTROW_INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

// For a head's part of a later token. Tokens lie pages apart, where the hardware's prefetcher does not follow.
HOTROW_INLINE void prefetch_floats(const float* first, size_t count) {
  for (size_t i = 0; i < count; i += 64 / sizeof(float)) __builtin_prefetch(first + i);
}

// Calls step(first, count) for each vector of `size` elements; count is V::lanes in all but the last.
template <class V, class Step>
HOTROW_INLINE void for_each_vector(size_t size, Step step) {
  size_t first = 0;
  for (; first + V::lanes <= size; first += V::lanes) step(first, V::lanes);
  if (first < size) step(first, size - first);
}

// The first `count` of a vector's worth of 16-bit values, and zeros.
template <class V, class T>
HOTROW_INLINE auto widen_first(const T* values, size_t count) {
  if (count == V::lanes) return V::widen(values);
  T padded[V::lanes] = {};
  __builtin_memcpy(padded, values, count * sizeof(T));
  return V::widen(padded);
}

// sums[r][v] += factor(r, i) * vector(i, v), for i below `count`.
template <class V, size_t Rows, size_t Vectors, class Factor, class Vector>
HOTROW_INLINE void accumulate(typename V::F (&sums)[Rows][Vectors], size_t count, Factor factor, Vector vector) {
  for (size_t i = 0; i < count; ++i) {
    typename V::F loaded[Vectors];
    HOTROW_UNROLL
    for (size_t v = 0; v < Vectors; ++v) loaded[v] = vector(i, v);
    HOTROW_UNROLL
    for (size_t r = 0; r < Rows; ++r) {
      const auto scale = V::broadcast(factor(r, i));
      HOTROW_UNROLL
      for (size_t v = 0; v < Vectors; ++v) sums[r][v] = V::fma(scale, loaded[v], sums[r][v]);
    }
  }
}

// Relative error below 2e-7. Arguments are clamped to the range of a float's exponent.
template <class V>
HOTROW_INLINE typename V::F exp(typename V::F x) {
  x = V::min(V::broadcast(88.F), V::max(V::broadcast(-87.F), x));
  const auto twos = V::round(x * V::broadcast(1.44269504F));
  const auto whole = V::to_floats(twos);
  const auto rest = V::fma(whole, V::broadcast(2.12194440e-4F), V::fma(whole, V::broadcast(-0.693359375F), x));
  auto series = V::broadcast(1.F / 720);
  series = V::fma(series, rest, V::broadcast(1.F / 120));
  series = V::fma(series, rest, V::broadcast(1.F / 24));
  series = V::fma(series, rest, V::broadcast(1.F / 6));
  series = V::fma(series, rest, V::broadcast(0.5F));
  series = V::fma(series, rest, V::broadcast(1.F));
  series = V::fma(series, rest, V::broadcast(1.F));
  return series * V::power_of_two(twos);
}

template <class V>
HOTROW_INLINE float largest(const float* values, size_t count) {
  auto best = V::broadcast(values[0]);
  size_t i = 0;
  for (; i + V::lanes <= count; i += V::lanes) best = V::max(best, V::load(values + i));
  float result = V::largest(best);
  for (; i < count; ++i) result = values[i] > result ? values[i] : result;
  return result;
}

}  // namespace
}  // namespace hotrow::cpu
