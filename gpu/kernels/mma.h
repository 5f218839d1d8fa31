#pragma once

#include "gpu/kernels/device.h"

// A warp's matrix products on tensor cores: sums[16, 8] += a[16, k] * b[k, 8], with k = 32 in int8 and 16 in halves.
// The warp is 8 quads of 4 lanes. A word holds consecutive k, and lane t of quad g has:
//
//   a[0], a[2]        words t and t + 4 of row g           a[1], a[3]        those of row g + 8
//   b.x, b.y          words t and t + 4 of column g
//   sums[0], sums[1]  columns 2t and 2t + 1 of row g       sums[2], sums[3]  those of row g + 8
//
// Code for a generation before sm_75 traps, so a kernel checks has_mma() first, or the host does. Whoever compiles the
// kernels for a CPU supplies the same functions.
namespace hotrow::gpu {

constexpr uint32_t quad_lanes = 4, warp_quads = warp_lanes / quad_lanes;
__device__ __forceinline__ uint32_t quad_index() { return threadIdx.x % warp_lanes / quad_lanes; }
__device__ __forceinline__ uint32_t quad_lane() { return threadIdx.x % quad_lanes; }

#ifdef __CUDACC__

__device__ __forceinline__ constexpr bool has_mma() {
#if __CUDA_ARCH__ >= 750
  return true;
#else
  return false;
#endif
}

__device__ __forceinline__ void mma_int8(const uint32_t (&a)[4], uint2 b, int (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
#elif __CUDA_ARCH__ >= 750
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
        : "r"(a[i]), "r"(i < 2 ? b.x : b.y));
  }
#else
  __trap();
#endif
}

__device__ __forceinline__ void mma_half(const uint32_t (&a)[4], uint2 b, float (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
#elif __CUDA_ARCH__ >= 750
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i == 0 ? b.x : b.y));
  }
#else
  __trap();
#endif
}

// The `b` of both halves of [16, 16] numbers of 16 bits that lie by rows in shared memory. `corner` and each row are
// aligned to 16 bytes.
__device__ __forceinline__ void load_columns(const uint16_t* corner, uint32_t stride, uint2 (&b)[2]) {
#if __CUDA_ARCH__ >= 750
  const uint16_t* row = corner + threadIdx.x % 16 * stride + threadIdx.x % warp_lanes / 16 * 8;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(b[0].x), "=r"(b[0].y), "=r"(b[1].x), "=r"(b[1].y)
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
#else
  __trap();
#endif
}

#endif

}  // namespace hotrow::gpu
