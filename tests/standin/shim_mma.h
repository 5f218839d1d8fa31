#pragma once

// The counterparts of gpu/kernels/mma.h. Each lane posts its fragments, and then computes its sums from them all.

#include "tests/standin/shim.h"

namespace hotrow::standin {

// `read(word, out)` unpacks one word.
template <int PerWord, class Sum, class Read>
void multiply_fragments(const uint32_t (&a)[4], uint2 b, Sum (&sums)[4], Read read) {
  if (current_sm < 75) fault(gpu::code::launch_failed, "a matrix product that this generation lacks");
  constexpr int depth = 8 * PerWord;
  // Two for each warp, in turn: no lane can be two products ahead of another.
  static Sum posted[32][2][24][depth];
  static uint8_t turns[1024];
  const unsigned quad = current_lane / 4, lane = current_lane % 4;
  auto& lines = posted[threadIdx.x / 32][++turns[threadIdx.x] % 2];  // 16 rows of a, then 8 columns of b
  for (unsigned i = 0; i < 4; ++i) read(a[i], &lines[quad + i % 2 * 8][(lane + i / 2 * 4) * PerWord]);
  read(b.x, &lines[16 + quad][lane * PerWord]);
  read(b.y, &lines[16 + quad][(lane + 4) * PerWord]);
  __syncwarp();
  for (unsigned i = 0; i < 4; ++i) {
    for (int k = 0; k < depth; ++k) sums[i] += lines[quad + i / 2 * 8][k] * lines[16 + 2 * lane + i % 2][k];
  }
}

}  // namespace hotrow::standin

namespace hotrow::gpu {

inline void mma_int8(const uint32_t (&a)[4], uint2 b, int (&sums)[4]) {
  standin::multiply_fragments<4>(a, b, sums, [](uint32_t word, int* out) {
    for (int i = 0; i < 4; ++i) out[i] = static_cast<int>(word << (24 - 8 * i)) >> 24;
  });
}

inline void mma_half(const uint32_t (&a)[4], uint2 b, float (&sums)[4]) {
  standin::multiply_fragments<2>(a, b, sums, [](uint32_t word, float* out) {
    out[0] = half_to_float(word & 0xFFFF);
    out[1] = half_to_float(word >> 16);
  });
}

inline void load_columns(const uint16_t* corner, size_t stride, uint2 (&b)[2]) {
  if (reinterpret_cast<uintptr_t>(corner) % 16 != 0 || stride % 8 != 0) {
    standin::fault(code::misaligned_address, "misaligned matrix", corner);
  }
  const size_t quad = standin::current_lane / 4, lane = standin::current_lane % 4;
  const auto pair = [&](size_t row, size_t column) {
    return corner[row * stride + column] | uint32_t{corner[(row + 1) * stride + column]} << 16;
  };
  for (size_t half = 0; half < 2; ++half)
    b[half] = {pair(2 * lane, 8 * half + quad), pair(8 + 2 * lane, 8 * half + quad)};
}

}  // namespace hotrow::gpu
