#pragma once

// What kernels need beyond CUDA's built-in functions. Whoever compiles them for a CPU supplies the same names.

#include <cstdint>

#include "runtime/weights/fp8.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
#include <mma.h>
#define HOTROW_WMMA
#endif

namespace hotrow::gpu {

constexpr int warp_lanes = 32;
constexpr unsigned all_lanes = 0xffffffff;

#ifdef __CUDACC__

#ifdef HOTROW_WMMA
__device__ __forceinline__ bool has_tensor_cores() { return true; }
#endif

__device__ __forceinline__ float half_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds to nearest, ties to even.
__device__ __forceinline__ uint16_t float_to_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Each puts `low` in the low half of its result.
__device__ __forceinline__ uint32_t to_half_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return float_to_half(low) | uint32_t{float_to_half(high)} << 16;
#endif
}

__device__ __forceinline__ uint32_t to_bfloat_pair(float low, float high) {
  uint32_t pair = 0;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else  // a later card may run an earlier one's PTX
  const auto rounded = [](float value) { return value != value ? 0x7FFF : (__float_as_uint(value) + 0x8000) >> 16; };
  pair = rounded(low) | rounded(high) << 16;
#endif
  return pair;
}

__device__ __forceinline__ uint32_t to_fp8_pair(float low, float high) {
  uint16_t pair = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#else
  pair = float_to_fp8(low) | float_to_fp8(high) << 8;
#endif
  return pair;
}

// Nibble i of `selector` picks byte i of the result from the 8 bytes of `low` and `high`. Unlike in __byte_perm,
// a nibble's top bit counts: it fills the byte with the sign of the byte picked.
__device__ __forceinline__ uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// The launch's `shared_bytes`, aligned to 16.
template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ uint4 dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

// A hint to fetch the 128 bytes around `address` into the L2 cache.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A hint, for the time before wait_for_previous_kernel(), so only cards that overlap launches act on it.
// The address and the size are multiples of 16.
__device__ __forceinline__ void prefetch_to_l2([[maybe_unused]] const void* address, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  for (uint32_t offset = 0; offset < bytes; offset += 128) prefetch_line(static_cast<const char*>(address) + offset);
#endif
}

// Lets the next kernel start early, if it was launched with `overlap_previous`.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A kernel launched with `overlap_previous` calls this before it touches anything that earlier kernels write,
// and before it writes anything that they read.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#endif

}  // namespace hotrow::gpu
