#pragma once

// The counterparts of gpu/kernels/mma.h. Each lane posts its fragments, and then computes its sums from them all.

#include "tests/standin/shim.h"

namespace hotrow::standin {

// The 16 rows of a, then the 8 columns of b. `read(word, out)` unpacks one word.
template <class T, size_t PerWord, class Read>
const auto& exchange_fragments(const uint32_t (&a)[4], uint2 b, Read read) {
  if (current_sm < 75) fault(gpu::code::launch_failed, "a matrix product that this generation lacks");
  // Two for each warp, in turn: no lane can be two products ahead of another.
  static T posted[32][2][24][8 * PerWord];
  static uint8_t turns[1024];
  const size_t quad = current_lane / 4, lane = current_lane % 4;
  auto& lines = posted[threadIdx.x / 32][++turns[threadIdx.x] % 2];
  for (size_t i = 0; i < 4; ++i) read(a[i], &lines[quad + i % 2 * 8][(lane + i / 2 * 4) * PerWord]);
  read(b.x, &lines[16 + quad][lane * PerWord]);
  read(b.y, &lines[16 + quad][(lane + 4) * PerWord]);
  __syncwarp();
  return lines;
}

// Without checks, so that it is vectorised.
template <class T, size_t Depth, class Sum>
__attribute__((no_sanitize("alignment"))) void add_products(const T (&lines)[24][Depth], Sum (&sums)[4]) {
  for (size_t i = 0; i < 4; ++i) {
    const T *row = lines[current_lane / 4 + i / 2 * 8], *column = lines[16 + current_lane % 4 * 2 + i % 2];
    Sum sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t k = 0; k < Depth; ++k) sum += row[k] * column[k];
    sums[i] += sum;
  }
}

}  // namespace hotrow::standin

namespace hotrow::gpu {

inline bool has_mma() { return standin::current_sm >= 75; }

inline void mma_int8(const uint32_t (&a)[4], uint2 b, int (&sums)[4]) {
  standin::tally.tensor_products += size_t{4} * 32;
  ++standin::tally.int8_mmas;
  const auto read = [](uint32_t word, int16_t* out) {
    for (int i = 0; i < 4; ++i) out[i] = static_cast<int16_t>(static_cast<int>(word << (24 - 8 * i)) >> 24);
  };
  standin::add_products(standin::exchange_fragments<int16_t, 4>(a, b, read), sums);
}

inline void mma_half(const uint32_t (&a)[4], uint2 b, float (&sums)[4]) {
  standin::tally.tensor_products += standin::half_product_cost * 4 * 16;
  const auto read = [](uint32_t word, float* out) {
    out[0] = half_to_float(word & 0xFFFF);
    out[1] = half_to_float(word >> 16);
  };
  standin::add_products(standin::exchange_fragments<float, 2>(a, b, read), sums);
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
