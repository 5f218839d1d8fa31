#pragma once

// CUDA's keywords, vector types, and memory and warp operations, for compiling kernels as C++.

#include <bit>
#include <cstdint>
#include <type_traits>

#include "gpu/driver/codes.h"
#include "tests/standin/executor.h"
#include "tests/standin/memory.h"
#include "tests/standin/shim_math.h"
#include "tests/standin/shim_wmma.h"

#define HOTROW_WMMA
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // blocks run one at a time

// NOLINTBEGIN(bugprone-macro-parentheses)
#define STANDIN_VECTORS(name, T)                             \
  struct alignas(2 * sizeof(T)) name##2 {                    \
    T x, y;                                                  \
  };                                                         \
  struct alignas(4 * sizeof(T)) name##4 {                    \
    T x, y, z, w;                                            \
  };                                                         \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
// NOLINTEND(bugprone-macro-parentheses)
STANDIN_VECTORS(char, signed char)
STANDIN_VECTORS(uchar, unsigned char)
STANDIN_VECTORS(short, short)
STANDIN_VECTORS(ushort, unsigned short)
STANDIN_VECTORS(int, int)
STANDIN_VECTORS(uint, unsigned)
STANDIN_VECTORS(float, float)

constexpr int warpSize = 32;

template <class T>
__forceinline__ T __ldg(const T* pointer) {
  using namespace hotrow::standin;
  if (const Allocation* allocation = find_allocation(pointer, sizeof(T))) {
    outcome.bytes_read[static_cast<int>(allocation->space)] += sizeof(T);
    if (allocation->space == Space::device) count_load(pointer);
  } else {
    check_module_load(pointer);
  }
  if (reinterpret_cast<uintptr_t>(pointer) % sizeof(T) != 0) {
    fault(hotrow::gpu::code::misaligned_address, "misaligned load", pointer);
  }
  return *pointer;
}
template <class T>
__forceinline__ T __ldcs(const T* pointer) {
  return __ldg(pointer);
}
template <class T>
__forceinline__ T __ldcg(const T* pointer) {
  return __ldg(pointer);
}

// Threads change only at barriers and warp operations, so plain updates are atomic and fences need do nothing.
template <class T>
T atomicExch(T* target, std::type_identity_t<T> value) {
  const T old = *target;
  *target = value;
  return old;
}
template <class T>
T atomicAdd(T* target, std::type_identity_t<T> value) {
  return atomicExch(target, *target + value);
}
template <class T>
T atomicMax(T* target, std::type_identity_t<T> value) {
  return atomicExch(target, max(*target, value));
}
template <class T>
T atomicMin(T* target, std::type_identity_t<T> value) {
  return atomicExch(target, min(*target, value));
}
template <class T>
T atomicOr(T* target, std::type_identity_t<T> value) {
  return atomicExch(target, *target | value);
}
template <class T>
T atomicCAS(T* target, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return atomicExch(target, *target == expected ? value : *target);
}
inline unsigned atomicInc(unsigned* target, unsigned limit) {
  return atomicExch(target, *target >= limit ? 0 : *target + 1);
}
inline void __threadfence_block() {}
inline void __threadfence() {}
inline void __threadfence_system() {}
inline void __trap() { hotrow::standin::fault(hotrow::gpu::code::launch_failed, "trap"); }

inline void __syncthreads() { hotrow::standin::block_barrier(false); }
inline int __syncthreads_count(int vote) { return static_cast<int>(hotrow::standin::block_barrier(vote != 0)); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline void __syncwarp(unsigned mask = ~0U) { hotrow::standin::warp_exchange(mask, 0, 0); }

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return hotrow::standin::warp_exchange(mask, vote != 0, hotrow::standin::ballot_source);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote == 0) == 0; }

namespace hotrow::standin {

template <class T>
T shuffle(unsigned mask, T value, unsigned source) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  return std::bit_cast<T>(static_cast<Bits>(warp_exchange(mask, std::bit_cast<Bits>(value), source)));
}

}  // namespace hotrow::standin

// `width` cuts the warp into segments. A lane whose source lies outside its segment keeps its own value.
template <class T>
auto __shfl_sync(unsigned mask, T value, int source, unsigned width = warpSize) {
  return hotrow::standin::shuffle(mask, +value, (hotrow::standin::current_lane & -width) | (source & (width - 1)));
}
template <class T>
auto __shfl_xor_sync(unsigned mask, T value, int flip, unsigned width = warpSize) {
  const unsigned lane = hotrow::standin::current_lane;
  const unsigned source = lane ^ (flip & (warpSize - 1));
  return hotrow::standin::shuffle(mask, +value, source <= (lane | (width - 1)) ? source : lane);
}
template <class T>
auto __shfl_down_sync(unsigned mask, T value, unsigned distance, unsigned width = warpSize) {
  const unsigned lane = hotrow::standin::current_lane;
  return hotrow::standin::shuffle(mask, +value, lane % width + distance < width ? lane + distance : lane);
}
template <class T>
auto __shfl_up_sync(unsigned mask, T value, unsigned distance, unsigned width = warpSize) {
  const unsigned lane = hotrow::standin::current_lane;
  return hotrow::standin::shuffle(mask, +value, lane % width >= distance ? lane - distance : lane);
}

// The counterparts of gpu/kernels/device.h.
namespace hotrow::gpu {

template <class T>
T* dynamic_shared() {
  return reinterpret_cast<T*>(standin::dynamic_shared_memory);
}
inline void prefetch_line(const void* /*address*/) {}
inline void prefetch_to_l2(const void* /*address*/, uint32_t /*bytes*/) {}
inline bool has_tensor_cores() { return standin::current_sm >= 70; }
inline void launch_dependents() {}
inline void wait_for_previous_kernel() {}

}  // namespace hotrow::gpu
