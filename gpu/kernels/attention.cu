// Attention over the paged KV cache, in tiles with a running softmax.
#include "gpu/kernels/attention_heads.h"
#include "gpu/kernels/attention_list.h"
#include "gpu/kernels/attention_tile.h"

namespace hotrow::gpu {
namespace attention {

// Two warps of the block write the key and the value: its last, since the first have the most to do for queries.
template <uint32_t Chunks>
__device__ __forceinline__ void append(const AttentionArgs& args, uint32_t token, uint32_t kv_head) {
  __shared__ float vectors[2][Chunks * tile_size];
  const uint32_t warp = (blockDim.x - 1 - threadIdx.x) / warp_lanes, lane = threadIdx.x % warp_lanes;
  if (warp >= 2) return;
  const bool is_key = warp == 0;
  const VectorFormat format = is_key ? args.format.keys : args.format.values;
  const Place place = args.places[token];
  const uint32_t position = place.position % page_tokens;
  uint8_t* start = page_of(args, place.sequence, place.position / page_tokens, kv_head);
  start += is_key ? 0 : args.format.keys.bytes();
  float2 pairs[Chunks];
#pragma unroll
  for (uint32_t chunk = 0; chunk < Chunks; ++chunk) {
    pairs[chunk] = is_key ? pair_after_rope(args, token, args.keys.at(token, kv_head), chunk)
                          : plain_pair(args, args.values.at(token, kv_head), chunk);
  }
  const auto store_half = [&](uint32_t byte, float value) {
    *reinterpret_cast<uint16_t*>(start + byte) = float_to_half(value);
  };
#pragma unroll
  for (uint32_t chunk = 0; chunk < Chunks; ++chunk) {
    if (chunk * tile_size >= format.size) break;
    const uint32_t d = chunk * tile_size + first_column();
    if (format.quantized()) {
      const float2 pair = rotate_head(format, pairs[chunk]);
      vectors[warp][d] = pair.x;
      vectors[warp][d + 1] = pair.y;
    } else if (d < format.size) {
      store_half(format.code_at(position, d), pairs[chunk].x);
      store_half(format.code_at(position, d + 1), pairs[chunk].y);
    }
  }
  if (!format.quantized()) return;
  __syncwarp();
  if (lane >= format.size / cache_group) return;
  store_half(format.scale_at(position, lane), format.quantize(vectors[warp], lane, position, start));
}

// A thread's part of the running softmaxes of its warp's rows.
template <bool Wide>
struct Running {
  static constexpr uint32_t rows = Tiles<Wide>::warp_rows, chunks = Tiles<Wide>::value_chunks;

  float peaks[rows];
  float totals[rows];  // of this lane's positions, until they are summed at the end
  float mixes[chunks][rows][2];
};

template <bool Wide>
__device__ __forceinline__ void load_queries(const AttentionArgs& args, const Block& block, Tiles<Wide>& tiles) {
  for (uint32_t row = row_of(0); row < block.rows; row += tile_warps) {
    prepare_query(args, block.token(row), block.head(row), [&](uint32_t chunk, uint32_t halves) {
      *reinterpret_cast<uint32_t*>(&tiles.queries[row][chunk * tile_size + first_column()]) = halves;
    });
  }
}

// Turns a page's scores into tiles.weights. A row of another sequence sees none of it.
template <bool Wide>
__device__ __forceinline__ void update_softmax(const AttentionArgs& args, const Block& block, Place first,
                                               const typename Tiles<Wide>::Cells& scores, Running<Wide>& running,
                                               Tiles<Wide>& tiles) {
#pragma unroll
  for (uint32_t r = 0; r < Running<Wide>::rows; ++r) {
    const uint32_t row = row_of(r);
    if (row >= block.rows) break;
    const Place place = args.places[block.token(row)];
    const float slope = args.slopes != nullptr ? args.slopes[block.head(row)] : 0;
    float pair[2];
    bool seen[2];
#pragma unroll
    for (uint32_t c = 0; c < 2; ++c) {
      const uint32_t position = first.position + first_column() + c;
      seen[c] = sees(args, place, {first.sequence, position});
      pair[c] = seen[c] ? scores[r][c] - slope * static_cast<float>(place.position - position) : lowest;
    }
    const float peak = warp_max(fmaxf(running.peaks[r], fmaxf(pair[0], pair[1])));
    const float kept = __expf(running.peaks[r] - peak);
    const uint32_t weights = to_half_pair(seen[0] ? __expf(pair[0] - peak) : 0, seen[1] ? __expf(pair[1] - peak) : 0);
    *reinterpret_cast<uint32_t*>(&tiles.weights[row][first_column()]) = weights;
    running.peaks[r] = peak;
    running.totals[r] = running.totals[r] * kept + (low_half(weights) + high_half(weights));
#pragma unroll
    for (auto& mix : running.mixes) {
      mix[r][0] *= kept;
      mix[r][1] *= kept;
    }
  }
}

// This block's split of the run's pages.
template <class Run>
__device__ __forceinline__ Run split_of(Run run, uint32_t splits) {
  const uint32_t pages = run.end_page - run.first_page;
  run.end_page = run.first_page + pages * (blockIdx.z + 1) / splits;
  run.first_page += pages * blockIdx.z / splits;
  return run;
}

// Each tile is fetched while the one before is multiplied. The run is a PageRun or a ListedRun.
template <bool MayBeLatent, bool Wide, class Run>
__device__ __forceinline__ void attend_pages(const AttentionArgs& args, const Block& block, const Run& run,
                                             Running<Wide>& running, Tiles<Wide>& tiles) {
  if (run.first_page >= run.end_page) return;
  const uint32_t end_page = run.end_page, scored = scored_chunks(args);
  const VectorFormat values = args.format.values;
  auto current = run.page(args, run.first_page, block.kv_head);
  Fetched next = current.fetch_keys(args, 0);
  for (uint32_t page = run.first_page; page < end_page; ++page) {
    const auto later = run.page(args, min(page + 1, end_page - 1), block.kv_head);
    typename Tiles<Wide>::Cells scores = {};
    for (uint32_t chunk = 0; chunk < scored; ++chunk) {
      stage_scored<MayBeLatent>(args, chunk, next, tiles.cached);
      next = chunk + 1 == scored ? current.fetch_values(args, 0) : fetch_scored<MayBeLatent>(args, current, chunk + 1);
      if (chunk == 0 && page + 1 < end_page) later.prefetch();
      multiply(&tiles.queries[0][chunk * tile_size], Tiles<Wide>::query_stride, block.rows, tiles, scores);
    }
    update_softmax(args, block, run.first_place(page), scores, running, tiles);
#pragma unroll
    for (uint32_t chunk = 0; chunk < Running<Wide>::chunks; ++chunk) {
      if (chunk >= block.chunks) break;
      stage(values, next, tiles.cached);
      if (chunk + 1 < block.chunks) {
        next = current.fetch_values(args, chunk + 1);
      } else if (page + 1 < end_page) {
        next = later.fetch_keys(args, 0);
      }
      multiply(&tiles.weights[0][0], half_stride, block.rows, tiles, running.mixes[chunk]);
    }
    current = later;
  }
}

// As many as the grid has, but no more than any of the block's tokens sees pages.
__device__ __forceinline__ uint32_t splits_of(const AttentionArgs& args, const Block& block) {
  uint32_t splits = 1;
  for (uint32_t token = block.token(0); splits < gridDim.z && token < block.end_token(); ++token) {
    const uint32_t position = args.places[token].position;
    splits = max(splits, position / page_tokens + 1 - first_seen(args, position) / page_tokens);
  }
  return min(splits, gridDim.z);
}

// A row's first partial. Each has the peak, the total, and then the mix.
__device__ __forceinline__ float* partials_of(const AttentionArgs& args, const Block& block, uint32_t row) {
  return args.partials + (block.token(row) * args.heads + block.head(row)) * gridDim.z * partial_size(args.value_size);
}

template <bool Wide>
__device__ __forceinline__ void save_partials(const AttentionArgs& args, const Block& block,
                                              const Running<Wide>& running) {
#pragma unroll
  for (uint32_t r = 0; r < Running<Wide>::rows; ++r) {
    if (row_of(r) >= block.rows) break;
    auto* saved =
        reinterpret_cast<float2*>(partials_of(args, block, row_of(r)) + blockIdx.z * partial_size(args.value_size));
    if (first_column() == 0) saved[0] = make_float2(running.peaks[r], running.totals[r]);
#pragma unroll
    for (uint32_t chunk = 0; chunk < Running<Wide>::chunks; ++chunk) {
      const uint32_t d = chunk * tile_size + first_column();
      if (d < args.format.values.size)
        saved[1 + d / 2] = make_float2(running.mixes[chunk][r][0], running.mixes[chunk][r][1]);
    }
  }
}

// In a fixed order, whichever block does it. Each lane weighs one split, and each warp then mixes a chunk of a row.
__device__ __forceinline__ void merge_partials(const AttentionArgs& args, const Block& block, uint32_t splits) {
  static_assert(most_partials / 2 <= warp_lanes);
  constexpr uint32_t at_once = 16;
  const uint32_t lane = threadIdx.x % warp_lanes, stride = partial_size(args.value_size) / 2;
  for (uint32_t task = threadIdx.x / warp_lanes; task < block.rows * block.chunks; task += tile_warps) {
    const uint32_t row = task / block.chunks, chunk = task % block.chunks, d = chunk * tile_size + first_column();
    const auto* saved = reinterpret_cast<const float2*>(partials_of(args, block, row));
    const float2 part = lane < splits ? __ldcg(saved + lane * stride) : make_float2(lowest, 0);
    const float peak = warp_max(part.x), weight = __expf(part.x - peak);
    const float share = weight * mix_scale(args, block.head(row), peak, warp_sum(weight * part.y));
    float2 mix = make_float2(0, 0);
    for (uint32_t first = 0; first < splits; first += at_once) {
      float2 mixes[at_once];
#pragma unroll
      for (uint32_t i = 0; i < at_once; ++i) {
        const bool exists = first + i < splits && d < args.format.values.size;
        mixes[i] = exists ? __ldcg(saved + (first + i) * stride + 1 + d / 2) : make_float2(0, 0);
      }
#pragma unroll
      for (uint32_t i = 0; i < at_once; ++i) {
        const float factor = __shfl_sync(all_lanes, share, first + i);
        mix = make_float2(mix.x + factor * mixes[i].x, mix.y + factor * mixes[i].y);
      }
    }
    write_mix(args, block.token(row), block.head(row), chunk, mix);
  }
}

template <bool Wide>
__device__ __forceinline__ void write_outputs(const AttentionArgs& args, const Block& block,
                                              const Running<Wide>& running) {
#pragma unroll
  for (uint32_t r = 0; r < Running<Wide>::rows; ++r) {
    if (row_of(r) >= block.rows) break;
    const uint32_t head = block.head(row_of(r));
    const float scale = mix_scale(args, head, running.peaks[r], running.totals[r]);
#pragma unroll
    for (uint32_t chunk = 0; chunk < Running<Wide>::chunks; ++chunk) {
      if (chunk >= block.chunks) break;
      const float(&mix)[2] = running.mixes[chunk][r];
      write_mix(args, block.token(row_of(r)), head, chunk, make_float2(mix[0] * scale, mix[1] * scale));
    }
  }
}

template <bool Wide>
__device__ __forceinline__ Running<Wide> start_rows(const AttentionArgs& args, const Block& block, Tiles<Wide>& tiles) {
  load_queries(args, block, tiles);
  __syncthreads();
  Running<Wide> running = {};
#pragma unroll
  for (float& peak : running.peaks) peak = lowest;
  return running;
}

template <bool Wide>
__device__ __forceinline__ void finish_rows(const AttentionArgs& args, const Block& block, Running<Wide>& running,
                                            uint32_t splits) {
  __shared__ bool last_to_arrive;
#pragma unroll
  for (uint32_t r = 0; r < Running<Wide>::rows; ++r) {
    if (row_of(r) < block.rows) running.totals[r] = warp_sum(running.totals[r]);
  }

  if (splits == 1) return write_outputs(args, block, running);

  // The last block to arrive merges them all.
  save_partials(args, block, running);
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    last_to_arrive = atomicInc(args.arrivals + blockIdx.x * gridDim.y + blockIdx.y, splits - 1) == splits - 1;
    __threadfence();
  }
  __syncthreads();
  if (last_to_arrive) merge_partials(args, block, splits);
}

template <bool Wide>
__device__ __forceinline__ void attend_tile(const AttentionArgs& args) {
  __shared__ Tiles<Wide> tiles;
  launch_dependents();
  // Places and page tables can be read already: the product before has called wait_then_launch_dependents().
  const Block block(args, blockIdx.x * Tiles<Wide>::rows, Tiles<Wide>::rows);
  const uint32_t split = blockIdx.z, splits = splits_of(args, block);
  uint32_t token = block.token(0);
  PageRun run = split_of(next_run(args, block, token), splits);
  if (split < splits && run.first_page < run.end_page) run.page(args, run.first_page, block.kv_head).prefetch();
  wait_for_previous_kernel();
  if (split >= splits) return;
  // Other tiles may write the same bytes.
  if (args.tokens == 1 && split + 1 == splits && args.keys.first != nullptr)
    append<Running<Wide>::chunks>(args, 0, block.kv_head);
  Running<Wide> running = start_rows(args, block, tiles);
  while (true) {
    attend_pages<Wide>(args, block, run, running, tiles);
    if (token == block.end_token()) break;
    run = split_of(next_run(args, block, token), splits);
  }
  finish_rows(args, block, running, splits);
}

}  // namespace attention

extern "C" __global__ void append_kv(AttentionArgs args) {
  wait_then_launch_dependents();
  attention::append<chunks_in(wide_head_size)>(args, blockIdx.x, blockIdx.y);
}

extern "C" __global__ void __launch_bounds__(block_threads, 2) attend(AttentionArgs args) {
  attention::attend_tile<false>(args);
}
extern "C" __global__ void __launch_bounds__(block_threads, 2) attend_wide(AttentionArgs args) {
  attention::attend_tile<true>(args);
}

// Each token has a list of its own, so a tile has the heads of only one. They fit the fewer rows of a wide tile.
extern "C" __global__ void __launch_bounds__(block_threads, 2) attend_listed(AttentionArgs args) {
  using namespace attention;
  __shared__ Tiles<true> tiles;
  launch_dependents();
  wait_for_previous_kernel();
  const uint32_t sharing = args.heads / args.kv_heads, token_tiles = gridDim.x / args.tokens;
  const uint32_t token = blockIdx.x / token_tiles, first_head = blockIdx.x % token_tiles * wide_tile_rows;
  const Block block(args, token * sharing + first_head, min(wide_tile_rows, sharing - first_head));
  const ListedRun run(args, token);
  const uint32_t splits = min(run.end_page, gridDim.z);
  if (blockIdx.z >= splits) return;
  Running<true> running = start_rows(args, block, tiles);
  attend_pages<false>(args, block, split_of(run, splits), running, tiles);
  finish_rows(args, block, running, splits);
}

}  // namespace hotrow::gpu
