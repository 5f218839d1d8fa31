#pragma once

// CUDA's warp matrix functions, for 16 by 16 by 16 in halves, by rows. A fragment's layout is opaque, so here the first
// lane holds all of it.

#include "gpu/driver/codes.h"
#include "tests/standin/executor.h"
#include "tests/standin/shim_math.h"

enum class __half : uint16_t {};

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  static_assert(M == 16 && N == 16 && K == 16);
  float cells[16][16];
};

inline bool holds_fragments() { return hotrow::standin::current_lane == 0; }

template <class T>
void require_aligned(const T* pointer, unsigned stride) {
  if (reinterpret_cast<uintptr_t>(pointer) % 32 == 0 && stride * sizeof(T) % 16 == 0) return;
  hotrow::standin::fault(hotrow::gpu::code::misaligned_address, "misaligned matrix", pointer);
}

template <class Fragment>
void fill_fragment(Fragment& fragment, float value) {
  for (int i = 0; holds_fragments() && i < 256; ++i) fragment.cells[i / 16][i % 16] = value;
}

template <class Fragment>
void load_matrix_sync(Fragment& fragment, const __half* from, unsigned stride) {
  if (!holds_fragments()) return;
  require_aligned(from, stride);
  const auto* halves = reinterpret_cast<const uint16_t*>(from);
  for (unsigned row = 0; row < 16; ++row) {
    for (unsigned i = 0; i < 16; ++i) fragment.cells[row][i] = hotrow::gpu::half_to_float(halves[row * stride + i]);
  }
}

template <class Fragment>
void store_matrix_sync(float* to, const Fragment& fragment, unsigned stride, layout_t /*layout*/) {
  if (!holds_fragments()) return;
  require_aligned(to, stride);
  for (unsigned i = 0; i < 256; ++i) to[i / 16 * stride + i % 16] = fragment.cells[i / 16][i % 16];
}

template <class Sum, class A, class B>
void mma_sync(Sum& out, const A& a, const B& b, const Sum& sum) {
  if (!holds_fragments()) return;
  hotrow::standin::tally.tensor_products += hotrow::standin::half_product_cost * 16 * 16 * 16;
  out = sum;
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 16; ++column) out.cells[row][column] += a.cells[row][k] * b.cells[k][column];
    }
  }
}

}  // namespace nvcuda::wmma
