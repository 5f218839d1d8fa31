// Attention for a prompt, on tensor cores. Each warp keeps the scores and the mixes of 16 queries in registers, and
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
  Tile slabs[2][slab_chunks];  // one is written while the other is read
  float mixes[prompt_rows][float_stride];
};

using Fragments = uint32_t[tile_size / 16][4];  // [16, 64] halves as a left operand
using Sums = float[tile_size / 8][4];           // [16, 64]

__device__ __forceinline__ uint32_t first_row() { return threadIdx.x / warp_lanes * query_rows; }

// Where prepare_queries puts the pair of a chunk that a lane has, so that a lane here finds its eight together.
__device__ __forceinline__ uint32_t place_of_pair(uint32_t lane) { return lane % quad_lanes * 8 + lane / quad_lanes; }

// `rows` are where this lane's pairs of its two queries start.
__device__ __forceinline__ void load_queries(const uint32_t* const (&rows)[2], uint32_t chunk, Fragments& queries) {
#pragma unroll
  for (uint32_t i = 0; i < 4; ++i) {
    const uint4 pairs = __ldg(reinterpret_cast<const uint4*>(rows[i % 2] + chunk * warp_lanes) + i / 2);
    queries[i / 2 * 2][i % 2] = pairs.x;
    queries[i / 2 * 2][i % 2 + 2] = pairs.y;
    queries[i / 2 * 2 + 1][i % 2] = pairs.z;
    queries[i / 2 * 2 + 1][i % 2 + 2] = pairs.w;
  }
}

__device__ __forceinline__ void multiply_chunk(const Fragments& left, const Tile& right, Sums& sums) {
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

// Each slab of the cache is fetched while the one before is multiplied. `turn` is the slab of shared memory in use.
__device__ __forceinline__ void attend_run(const AttentionArgs& args, const Block& block, const PageRun& run,
                                           const uint32_t* const (&own_queries)[2], Softmaxes& softmaxes,
                                           Staging& staging, uint32_t& turn) {
  const uint32_t scored = scored_chunks(args), first_mixed = blockIdx.z * slab_chunks;
  Fetched fetched[slab_chunks];
  const auto fetch_scored_slab = [&](const uint8_t* start, uint32_t page, uint32_t first) {
#pragma unroll
    for (uint32_t i = 0; i < slab_chunks; ++i)
      fetched[i] = fetch_scored<true>(args, CachedPage{start, run.length - page * page_tokens, args.format}, first + i);
  };
  const uint8_t* start = page_of(args, run.sequence, run.first_page, block.kv_head);
  fetch_scored_slab(start, run.first_page, 0);
  for (uint32_t page = run.first_page; page < run.end_page; ++page) {
    const uint8_t* later = page_of(args, run.sequence, min(page + 1, run.end_page - 1), block.kv_head);
    Sums scores = {};
    for (uint32_t first = 0; first < scored; first += slab_chunks) {
      Fragments queries[slab_chunks];
      turn ^= 1;
#pragma unroll
      for (uint32_t i = 0; i < slab_chunks; ++i) {
        load_queries(own_queries, min(first + i, scored - 1), queries[i]);
        stage_scored<true>(args, first + i, fetched[i], staging.slabs[turn][i]);
      }
      if (first + slab_chunks < scored) {
        fetch_scored_slab(start, page, first + slab_chunks);
      } else {
#pragma unroll
        for (uint32_t i = 0; i < slab_chunks; ++i) {
          fetched[i] = fetch(args.format.values, start + args.format.keys.bytes(), first_mixed + i,
                             run.length - page * page_tokens);
        }
      }
      __syncthreads();
#pragma unroll
      for (uint32_t i = 0; i < slab_chunks; ++i) {
        if (first + i < scored) multiply_chunk(queries[i], staging.slabs[turn][i], scores);
      }
    }
    Fragments weights;
    softmaxes.mask(args, {run.sequence, page * page_tokens}, scores);
    softmaxes.update(scores, weights);
    turn ^= 1;
#pragma unroll
    for (uint32_t i = 0; i < slab_chunks; ++i) stage(args.format.values, fetched[i], staging.slabs[turn][i]);
    if (page + 1 < run.end_page) fetch_scored_slab(later, page + 1, 0);
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < slab_chunks; ++i) {
      if (first_mixed + i < block.chunks) multiply_chunk(weights, staging.slabs[turn][i], softmaxes.mixes[i]);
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

extern "C" __global__ void __launch_bounds__(block_threads) prepare_queries(AttentionArgs args) {
  const uint32_t row = (blockIdx.x * block_threads + threadIdx.x) / warp_lanes;
  if (row >= args.tokens * args.heads) return;
  uint32_t* out = args.query_halves + size_t{row} * attention::scored_chunks(args) * warp_lanes +
                  prompt_attention::place_of_pair(threadIdx.x % warp_lanes);
  attention::prepare_query(args, row / args.heads, row % args.heads,
                           [&](uint32_t chunk, uint32_t halves) { out[chunk * warp_lanes] = halves; });
}

extern "C" __global__ void __launch_bounds__(block_threads, 1) attend_prompt(AttentionArgs args) {
  using namespace attention;
  using namespace prompt_attention;
  __shared__ Staging staging;
  // The last rows see the most pages, so they start first.
  const Block block(args, (gridDim.x - 1 - blockIdx.x) * prompt_rows, prompt_rows);
  const uint32_t* queries[2];  // rows past the end repeat the last
  Softmaxes softmaxes = {};
#pragma unroll
  for (uint32_t r = 0; r < 2; ++r) {
    const uint32_t row = min(first_row() + quad_index() + 8 * r, block.rows - 1);
    queries[r] = args.query_halves +
                 (size_t{block.token(row)} * args.heads + block.head(row)) * scored_chunks(args) * warp_lanes +
                 place_of_pair(quad_lane());
    softmaxes.places[r] = args.places[block.token(row)];
    softmaxes.slopes[r] = args.slopes != nullptr ? args.slopes[block.head(row)] : 0;
    softmaxes.peaks[r] = lowest;
  }
  uint32_t turn = 0;
  for (uint32_t token = block.token(0); token < block.end_token();) {
    attend_run(args, block, next_run(args, block, token), queries, softmaxes, staging, turn);
  }
  prompt_attention::write_outputs(args, block, softmaxes, staging);
}

}  // namespace hotrow::gpu
