#pragma once

#include "gpu/kernels/common.h"
#include "gpu/kernels/stored.h"

// What 32 weights of a quantised type are read into, and the loads that read them.
namespace hotrow::gpu::blocks {

// weight = scale * level + shift, in each half.
struct Group {
  int levels[group_inputs / 4];
  float scales[2];
  float shifts[2];

  __device__ __forceinline__ float weight(uint32_t i) const {
    return scales[i / 16] * static_cast<int8_t>(levels[i / 4] >> i % 4 * 8) + shifts[i / 16];
  }
};

// Blocks of 17 to 210 bytes leave `from` aligned only to `Alignment`. Words are then cut out of aligned ones, which
// reach up to four bytes further: something else always follows a tensor in the allocation.
template <uint32_t Alignment, int Words>
__device__ __forceinline__ void load_words(const uint8_t* from, uint32_t (&words)[Words]) {
  if constexpr (Alignment % 16 == 0 && Words == 4) {
    const uint4 loaded = __ldg(reinterpret_cast<const uint4*>(from));
    words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
  } else {
    const uint32_t skew = Alignment % 4 == 0 ? 0 : reinterpret_cast<uintptr_t>(from) % 4;
    const auto* aligned = reinterpret_cast<const uint32_t*>(from - skew);
#pragma unroll
    for (int i = 0; i < Words; ++i) {
      words[i] = Alignment % 4 == 0 ? __ldg(aligned + i)
                                    : prmt(__ldg(aligned + i), __ldg(aligned + i + 1), 0x3210 + 0x1111 * skew);
    }
  }
}

__device__ __forceinline__ float load_half(const uint8_t* from) {
  return half_to_float(__ldg(reinterpret_cast<const uint16_t*>(from)));
}

}  // namespace hotrow::gpu::blocks
