#pragma once

#include "gpu/kernels/attention.h"
#include "gpu/kernels/common.h"

// Both of attention's products are [rows, 64] times [64, 64], in halves with float sums: queries by a chunk of a
// page's keys, and weights by a chunk of its values.
namespace hotrow::gpu::attention {

constexpr uint32_t tile_size = head_chunk;
constexpr uint32_t tile_warps = block_threads / warp_lanes;

// Padded by 16 bytes, so that rows fall in different banks.
constexpr uint32_t half_stride = tile_size + 8, float_stride = tile_size + 4;
using Tile = uint16_t[tile_size][half_stride];

// Wide heads leave room for fewer rows.
template <bool Wide>
struct __align__(32) Tiles {
  static constexpr uint32_t rows = Wide ? wide_tile_rows : tile_rows, warp_rows = rows / tile_warps;
  static constexpr uint32_t value_chunks = chunks_in(Wide ? wide_head_size : narrow_head_size);
  static constexpr uint32_t query_stride = (value_chunks + (Wide ? 1 : 0)) * tile_size + 8;  // latents have a key too
  // A thread's part of a product. Each row belongs to one warp, whose lanes have two columns each.
  using Cells = float[warp_rows][2];

  uint16_t queries[rows][query_stride];
  uint16_t weights[rows][half_stride];
  Tile cached;
  float product[rows][float_stride];
};

__device__ __forceinline__ uint32_t row_of(uint32_t r) { return threadIdx.x / warp_lanes + r * tile_warps; }
__device__ __forceinline__ uint32_t first_column() { return threadIdx.x % warp_lanes * 2; }

__device__ __forceinline__ float low_half(uint32_t pair) { return half_to_float(static_cast<uint16_t>(pair)); }
__device__ __forceinline__ float high_half(uint32_t pair) { return half_to_float(static_cast<uint16_t>(pair >> 16)); }

// A thread's 16 elements of a tile of the cache, as they are stored: halves; or codes, with their scales as halves.
struct Fetched {
  uint4 halves[2];
  uint4 codes;
};
__device__ __forceinline__ uint32_t fetched_row() { return threadIdx.x / 4; }
__device__ __forceinline__ uint32_t fetched_column() { return threadIdx.x % 4 * 16; }

// From a position and an element of the keys, or of the values, that start at `start`.
__device__ __forceinline__ Fetched fetch_at(const VectorFormat& format, const uint8_t* start, uint32_t position,
                                            uint32_t element) {
  Fetched fetched = {};
  const uint8_t* halves = start + format.code_at(position, element);
  if (format.quantized()) {
    fetched.codes = __ldcg(reinterpret_cast<const uint4*>(halves));
    halves = start + format.scale_at(position, element / cache_group);
    if (!format.transposed) {
      fetched.halves[0].x = __ldcg(reinterpret_cast<const uint16_t*>(halves));
      return fetched;
    }
  }
  fetched.halves[0] = __ldcg(reinterpret_cast<const uint4*>(halves));
  fetched.halves[1] = __ldcg(reinterpret_cast<const uint4*>(halves) + 1);
  return fetched;
}

// Gives zeros past the head's end, and for values past the `written` positions.
__device__ __forceinline__ Fetched fetch(const VectorFormat& format, const uint8_t* start, uint32_t chunk,
                                         uint32_t written) {
  const uint32_t position = format.transposed ? fetched_column() : fetched_row();
  const uint32_t element = chunk * tile_size + (format.transposed ? fetched_row() : fetched_column());
  if (element >= format.size || position >= written) return {};
  return fetch_at(format, start, position, element);
}

// Puts the thread's elements into a tile in shared memory, as they lie in the cache or transposed.
__device__ __forceinline__ void stage(const VectorFormat& format, const Fetched& fetched, Tile& tile,
                                      bool transposes = false) {
  const uint32_t element = format.transposed ? fetched_row() : fetched_column();
  const uint32_t codes[4] = {fetched.codes.x, fetched.codes.y, fetched.codes.z, fetched.codes.w};
#pragma unroll
  for (uint32_t half = 0; half < 2; ++half) {
    const uint4 given = fetched.halves[half];
    uint32_t pairs[4] = {given.x, given.y, given.z, given.w};
    if (format.quantized()) {
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i) {
        const uint32_t bytes = codes[2 * half + i / 2] >> (i % 2 * 16);
        const uint32_t scales = format.transposed ? pairs[i] : fetched.halves[0].x * 0x10001;
        pairs[i] = to_half_pair(static_cast<float>(format.level_of(bytes, element)) * low_half(scales),
                                static_cast<float>(format.level_of(bytes >> 8, element)) * high_half(scales));
      }
    }
    const uint32_t column = fetched_column() + 8 * half;
    if (transposes) {
#pragma unroll
      for (uint32_t i = 0; i < 8; ++i)
        tile[column + i][fetched_row()] = static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16);
    } else {
      *reinterpret_cast<uint4*>(&tile[fetched_row()][column]) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
  }
}

template <bool Wide>
__device__ __forceinline__ void multiply_plainly(const uint16_t* left, uint32_t stride, uint32_t rows,
                                                 const Tiles<Wide>& tiles, typename Tiles<Wide>::Cells& sums) {
#pragma unroll 2
  for (uint32_t k = 0; k < tile_size && row_of(0) < rows; k += 4) {
    float right[4][2];
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t pair = *reinterpret_cast<const uint32_t*>(&tiles.cached[k + i][first_column()]);
      right[i][0] = low_half(pair);
      right[i][1] = high_half(pair);
    }
#pragma unroll
    for (uint32_t r = 0; r < Tiles<Wide>::warp_rows; ++r) {
      if (row_of(r) >= rows) break;
      const uint2 pairs = *reinterpret_cast<const uint2*>(left + row_of(r) * stride + k);
      const float factors[4] = {low_half(pairs.x), high_half(pairs.x), low_half(pairs.y), high_half(pairs.y)};
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i) {
        sums[r][0] += factors[i] * right[i][0];
        sums[r][1] += factors[i] * right[i][1];
      }
    }
  }
  __syncthreads();
}

#ifdef HOTROW_WMMA
// Each warp computes one 16 by 16 piece. Only the library knows which lane holds what, so it goes through memory.
template <bool Wide>
__device__ __forceinline__ void multiply_on_tensor_cores(const uint16_t* left, uint32_t stride, uint32_t rows,
                                                         Tiles<Wide>& tiles, typename Tiles<Wide>::Cells& sums) {
  namespace wmma = nvcuda::wmma;
  const uint32_t warp = threadIdx.x / warp_lanes, row = warp / 4 * 16, column = warp % 4 * 16;
  if (row < rows) {
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> piece;
    wmma::fill_fragment(piece, 0.F);
#pragma unroll
    for (uint32_t k = 0; k < tile_size; k += 16) {
      wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, wmma::row_major> a;
      wmma::fragment<wmma::matrix_b, 16, 16, 16, __half, wmma::row_major> b;
      wmma::load_matrix_sync(a, reinterpret_cast<const __half*>(left + row * stride + k), stride);
      wmma::load_matrix_sync(b, reinterpret_cast<const __half*>(&tiles.cached[k][column]), half_stride);
      wmma::mma_sync(piece, a, b, piece);
    }
    wmma::store_matrix_sync(&tiles.product[row][column], piece, float_stride, wmma::mem_row_major);
  }
  __syncthreads();
#pragma unroll
  for (uint32_t r = 0; r < Tiles<Wide>::warp_rows; ++r) {
    if (row_of(r) >= rows) break;
    const float2 pair = *reinterpret_cast<const float2*>(&tiles.product[row_of(r)][first_column()]);
    sums[r][0] += pair.x;
    sums[r][1] += pair.y;
  }
}
#endif

// sums += left * tiles.cached, for the first `rows`. The whole block calls it. It waits until both operands are
// written, and they may be overwritten as soon as it returns.
template <bool Wide>
__device__ __forceinline__ void multiply(const uint16_t* left, uint32_t stride, uint32_t rows, Tiles<Wide>& tiles,
                                         typename Tiles<Wide>::Cells& sums) {
  __syncthreads();
#ifdef HOTROW_WMMA
  if (has_tensor_cores()) return multiply_on_tensor_cores(left, stride, rows, tiles, sums);
#endif
  multiply_plainly(left, stride, rows, tiles, sums);
}

}  // namespace hotrow::gpu::attention
