// Attention for a prompt, on tensor cores. Each warp keeps 16 queries, their scores and their mixes in registers, and
// the block stages each page of the cache once for all its warps.
#include "gpu/kernels/attention_heads.h"
#include "gpu/kernels/attention_tile.h"
#include "gpu/kernels/mma.h"

namespace hotrow::gpu {
namespace prompt_attention {

using namespace attention;

constexpr uint32_t slab_chunks = prompt_slab / tile_size;  // staged together
constexpr uint32_t query_rows = prompt_rows / tile_warps;  // of a warp

union __align__(16) Staging {
  uint16_t slabs[2][slab_chunks][tile_size][half_stride];  // one is written while the other is read
  uint16_t queries[prompt_rows][half_stride];
  float mixes[prompt_rows][float_stride];
};

using Fragments = uint32_t[tile_size / 16][4];  // [16, 64] halves as a left operand
using Sums = float[tile_size / 8][4];           // [16, 64]

__device__ __forceinline__ uint32_t first_row() { return threadIdx.x / warp_lanes * query_rows; }

// Rows past the end repeat the last.
__device__ __forceinline__ void load_queries(const AttentionArgs& args, const Block& block, uint32_t chunk,
                                             Staging& staging, Fragments& queries) {
  constexpr uint32_t at_once = 8;
#pragma unroll 1
  for (uint32_t first = first_row(); first < first_row() + query_rows; first += at_once) {
    float2 pairs[at_once];
#pragma unroll
    for (uint32_t r = 0; r < at_once; ++r) {
      const uint32_t row = min(first + r, block.rows - 1);
      pairs[r] = query_pair(args, block.token(row), block.head(row), chunk);
    }
#pragma unroll
    for (uint32_t r = 0; r < at_once; ++r) {
      const float factor = query_scale(args, block.token(min(first + r, block.rows - 1)));
      *reinterpret_cast<uint32_t*>(&staging.queries[first + r][first_column()]) = query_halves(args, pairs[r], factor);
    }
  }
  __syncwarp();
#pragma unroll
  for (uint32_t i = 0; i < 16; ++i) {
    const uint16_t* row = staging.queries[first_row() + quad_index() + i % 2 * 8];
    queries[i / 4][i % 4] = reinterpret_cast<const uint32_t*>(row)[i / 2 * 4 + quad_lane()];
  }
  __syncwarp();
}

__device__ __forceinline__ void multiply_chunk(const Fragments& left, const uint16_t (&right)[tile_size][half_stride],
                                               Sums& sums) {
#pragma unroll
  for (uint32_t k = 0; k < tile_size / 16; ++k) {
#pragma unroll
    for (uint32_t n = 0; n < tile_size / 16; ++n) {
      uint2 columns[2];
      load_columns(&right[16 * k][16 * n], half_stride, columns);
      mma_half(left[k], columns[0], sums[2 * n]);
      mma_half(left[k], columns[1], sums[2 * n + 1]);
    }
  }
}

// The running softmaxes of a lane's two rows.
struct Softmaxes {
  Place places[2];
  float slopes[2];
  float peaks[2];
  float totals[2];  // of this lane's positions, until they are summed at the end
  Sums mixes[slab_chunks];

  __device__ __forceinline__ void mask(const AttentionArgs& args, Place page, Sums& scores) const {
    const auto sees_all = [&](Place place) {
      return place.sequence == page.sequence && page.position + page_tokens <= place.position + 1 &&
             page.position >= first_seen(args, place.position);
    };
    if (__all_sync(all_lanes, args.slopes == nullptr && sees_all(places[0]) && sees_all(places[1]))) return;
#pragma unroll
    for (uint32_t i = 0; i < 32; ++i) {
      const uint32_t position = page.position + i / 4 * 8 + 2 * quad_lane() + i % 2, r = i / 2 % 2;
      float& score = scores[i / 4][i % 4];
      score = sees(args, places[r], {page.sequence, position})
                  ? score - slopes[r] * static_cast<float>(places[r].position - position)
                  : -INFINITY;
    }
  }

  __device__ __forceinline__ void update(const Sums& scores, Fragments& weights) {
#pragma unroll
    for (uint32_t r = 0; r < 2; ++r) {
      float peak = peaks[r];
#pragma unroll
      for (const auto& four : scores) peak = fmaxf(peak, fmaxf(four[2 * r], four[2 * r + 1]));
      peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, 2));
      const float kept = __expf(peaks[r] - peak);
      peaks[r] = peak;
      totals[r] *= kept;
#pragma unroll
      for (uint32_t n = 0; n < tile_size / 8; ++n) {
        const float low = __expf(scores[n][2 * r] - peak), high = __expf(scores[n][2 * r + 1] - peak);
        totals[r] += low + high;
        weights[n / 2][n % 2 * 2 + r] = to_half_pair(low, high);
#pragma unroll
        for (Sums& mix : mixes) {
          mix[n][2 * r] *= kept;
          mix[n][2 * r + 1] *= kept;
        }
      }
    }
  }
};

// Passes slabs of the cache through shared memory. Each is fetched while the one before is multiplied.
class SlabQueue {
 public:
  __device__ __forceinline__ explicit SlabQueue(Staging& staging) : staging_(staging) {}

  __device__ __forceinline__ void request(const VectorFormat& format, const uint8_t* start, uint32_t slab,
                                          uint32_t written) {
#pragma unroll
    for (uint32_t i = 0; i < slab_chunks; ++i) fetched_[i] = fetch(format, start, slab * slab_chunks + i, written);
  }
  // The caller may request the next slab before it calls __syncthreads() and reads this one.
  __device__ __forceinline__ auto& receive(const VectorFormat& format) {
    turn_ ^= 1;
#pragma unroll
    for (uint32_t i = 0; i < slab_chunks; ++i) stage(format, fetched_[i], staging_.slabs[turn_][i]);
    return staging_.slabs[turn_];
  }

 private:
  Staging& staging_;
  Fetched fetched_[slab_chunks];
  uint32_t turn_ = 0;
};

__device__ __forceinline__ void attend_run(const AttentionArgs& args, const Block& block, const PageRun& run,
                                           const Fragments (&queries)[max_chunks], Softmaxes& softmaxes,
                                           SlabQueue& queue) {
  const VectorFormat keys = args.format.keys, values = args.format.values;
  const uint8_t* start = page_of(args, run.sequence, run.first_page, block.kv_head);
  queue.request(keys, start, 0, page_tokens);
  for (uint32_t page = run.first_page; page < run.end_page; ++page) {
    const uint8_t* later = page_of(args, run.sequence, min(page + 1, run.end_page - 1), block.kv_head);
    Sums scores = {};
#pragma unroll
    for (uint32_t slab = 0; slab < max_chunks / slab_chunks; ++slab) {
      if (slab * slab_chunks >= block.chunks) break;
      const auto& staged = queue.receive(keys);
      if ((slab + 1) * slab_chunks < block.chunks) {
        queue.request(keys, start, slab + 1, page_tokens);
      } else {
        queue.request(values, start + keys.bytes(), blockIdx.z, run.length - page * page_tokens);
      }
      __syncthreads();
#pragma unroll
      for (uint32_t i = 0; i < slab_chunks; ++i) {
        if (slab * slab_chunks + i < block.chunks) multiply_chunk(queries[slab * slab_chunks + i], staged[i], scores);
      }
    }
    Fragments weights;
    softmaxes.mask(args, {run.sequence, page * page_tokens}, scores);
    softmaxes.update(scores, weights);
    const auto& staged = queue.receive(values);
    if (page + 1 < run.end_page) queue.request(keys, later, 0, page_tokens);
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < slab_chunks; ++i) {
      if (blockIdx.z * slab_chunks + i < block.chunks) multiply_chunk(weights, staged[i], softmaxes.mixes[i]);
    }
    start = later;
  }
}

__device__ __forceinline__ void write_outputs(const AttentionArgs& args, const Block& block, const Softmaxes& softmaxes,
                                              Staging& staging) {
  float scales[2];
#pragma unroll
  for (uint32_t r = 0; r < 2; ++r) {
    float total = softmaxes.totals[r];
    total += __shfl_xor_sync(all_lanes, total, 1);
    total += __shfl_xor_sync(all_lanes, total, 2);
    scales[r] =
        mix_scale(args, block.head(min(first_row() + quad_index() + 8 * r, block.rows - 1)), softmaxes.peaks[r], total);
  }
#pragma unroll
  for (uint32_t i = 0; i < slab_chunks; ++i) {
    const uint32_t chunk = blockIdx.z * slab_chunks + i;
    if (chunk >= block.chunks) break;
    __syncthreads();
#pragma unroll
    for (uint32_t j = 0; j < 16; ++j) {
      const float* pair = softmaxes.mixes[i][j / 2] + j % 2 * 2;
      reinterpret_cast<float2*>(staging.mixes[first_row() + quad_index() + j % 2 * 8])[j / 2 * 4 + quad_lane()] =
          make_float2(pair[0] * scales[j % 2], pair[1] * scales[j % 2]);
    }
    __syncwarp();
    for (uint32_t row = first_row(); row < min(first_row() + query_rows, block.rows); ++row) {
      write_mix(args, block.token(row), block.head(row), chunk,
                *reinterpret_cast<const float2*>(&staging.mixes[row][first_column()]));
    }
  }
}

}  // namespace prompt_attention

extern "C" __global__ void __launch_bounds__(block_threads, 1) attend_prompt(AttentionArgs args) {
  using namespace attention;
  using namespace prompt_attention;
  __shared__ Staging staging;
  // The last rows see the most pages, so they start first.
  const Block block(args, (gridDim.x - 1 - blockIdx.x) * prompt_rows, prompt_rows);
  Fragments queries[max_chunks];
#pragma unroll
  for (uint32_t chunk = 0; chunk < max_chunks; ++chunk) {
    if (chunk < block.chunks) prompt_attention::load_queries(args, block, chunk, staging, queries[chunk]);
  }
  Softmaxes softmaxes = {};
#pragma unroll
  for (uint32_t r = 0; r < 2; ++r) {
    const uint32_t row = min(first_row() + quad_index() + 8 * r, block.rows - 1);
    softmaxes.places[r] = args.places[block.token(row)];
    softmaxes.slopes[r] = args.slopes != nullptr ? args.slopes[block.head(row)] : 0;
    softmaxes.peaks[r] = lowest;
  }
  __syncthreads();
  SlabQueue queue(staging);
  for (uint32_t token = block.token(0); token < block.end_token();) {
    attend_run(args, block, next_run(args, block, token), queries, softmaxes, queue);
  }
  prompt_attention::write_outputs(args, block, softmaxes, staging);
}

}  // namespace hotrow::gpu
