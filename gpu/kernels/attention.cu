// QK norms, RoPE, and attention over the paged KV cache, in tiles with a running softmax.
#include "gpu/kernels/attention.h"
#include "gpu/kernels/attention_tile.h"

namespace hotrow::gpu {
namespace attention {

constexpr float lowest = -1e30F;

__device__ __forceinline__ const float* head_of(const AttentionArgs& args, uint32_t token, uint32_t head) {
  return args.qkv + size_t{token} * args.qkv_stride + head * args.head_size;
}

// Element d of a query or a key after RoPE, with the first of every pair first; zero past the head's end.
__device__ __forceinline__ float after_rope(const AttentionArgs& args, uint32_t token, uint32_t head, uint32_t d) {
  const float* x = head_of(args, token, head);
  if (d >= 2 * args.pairs) return d < args.head_size ? x[d] : 0;
  const float* angles = args.angles + token * args.angle_stride;
  const uint32_t pair = d < args.pairs ? d : d - args.pairs;
  const float first = x[args.adjacent != 0 ? 2 * pair : pair];
  const float second = x[args.adjacent != 0 ? 2 * pair + 1 : args.pairs + pair];
  const float cosine = angles[pair], sine = angles[args.pairs + pair];
  return d < args.pairs ? first * cosine - second * sine : second * cosine + first * sine;
}

// The format's Hadamard transform of 64 elements, if it has one. Each lane of the warp holds two neighbours.
__device__ __forceinline__ float2 rotate_head(const VectorFormat& format, float2 x) {
  if (!format.quantized()) return x;
  x = make_float2((x.x + x.y) * format.hadamard_scale(), (x.x - x.y) * format.hadamard_scale());
  for (uint32_t distance = 1; 2 * distance < format.hadamard_block(); distance *= 2) {
    const float sign = (threadIdx.x & distance) != 0 ? -1 : 1;
    x.x = __shfl_xor_sync(all_lanes, x.x, distance) + sign * x.x;
    x.y = __shfl_xor_sync(all_lanes, x.y, distance) + sign * x.y;
  }
  return x;
}

__device__ __forceinline__ uint8_t* page_of(const AttentionArgs& args, uint32_t sequence, uint32_t page,
                                            uint32_t kv_head) {
  const size_t number = args.page_tables[sequence * args.table_size + page];
  return args.cache + (number * args.kv_heads + kv_head) * args.format.bytes();
}

// The block's first warp writes the key, and its second the value.
__device__ __forceinline__ void append(const AttentionArgs& args, uint32_t token, uint32_t kv_head) {
  __shared__ float vectors[2][max_head_size];
  const uint32_t warp = threadIdx.x / warp_lanes, lane = threadIdx.x % warp_lanes;
  if (warp >= 2) return;
  const bool is_key = warp == 0;
  const VectorFormat format = is_key ? args.format.keys : args.format.values;
  const Place place = args.places[token];
  const uint32_t position = place.position % page_tokens;
  uint8_t* start = page_of(args, place.sequence, place.position / page_tokens, kv_head);
  start += is_key ? 0 : args.format.keys.bytes();
  const auto element = [&](uint32_t d) {
    if (is_key) return after_rope(args, token, args.heads + kv_head, d);
    return d < args.head_size ? head_of(args, token, args.heads + args.kv_heads + kv_head)[d] : 0.F;
  };
  const auto store_half = [&](uint32_t byte, float value) {
    *reinterpret_cast<uint16_t*>(start + byte) = float_to_half(value);
  };
  if (!format.quantized()) {
    for (uint32_t d = lane; d < format.size; d += warp_lanes) store_half(format.code_at(position, d), element(d));
    return;
  }
  for (uint32_t first = 0; first < format.size; first += tile_size) {
    const uint32_t d = first + 2 * lane;
    const float2 pair = rotate_head(format, make_float2(element(d), element(d + 1)));
    vectors[warp][d] = pair.x;
    vectors[warp][d + 1] = pair.y;
  }
  __syncwarp();
  if (lane >= format.size / cache_group) return;
  store_half(format.scale_at(position, lane), format.quantize(vectors[warp], lane, position, start));
}

// A block's queries: tile_rows of the [tokens, heads that share it] of one KV head.
struct Block {
  __device__ __forceinline__ explicit Block(const AttentionArgs& args)
      : sharing(args.heads / args.kv_heads),
        kv_head(blockIdx.y),
        first_row(blockIdx.x * tile_rows),
        rows(min(tile_rows, args.tokens * sharing - first_row)),
        chunks((args.head_size + tile_size - 1) / tile_size) {}

  __device__ __forceinline__ uint32_t token(uint32_t row) const { return (first_row + row) / sharing; }
  __device__ __forceinline__ uint32_t head(uint32_t row) const {
    return kv_head * sharing + (first_row + row) % sharing;
  }

  uint32_t sharing;
  uint32_t kv_head;
  uint32_t first_row;
  uint32_t rows;
  uint32_t chunks;  // of tile_size elements in a head
};

// A thread's part of the running softmaxes of its warp's rows.
struct Running {
  float peaks[warp_rows];
  float totals[warp_rows];  // of this lane's positions, until they are summed at the end
  Cells mixes[max_chunks];
};

__device__ __forceinline__ uint32_t first_seen(const AttentionArgs& args, uint32_t position) {
  return args.window > 0 && position >= args.window ? position + 1 - args.window : 0;
}

__device__ __forceinline__ void load_queries(const AttentionArgs& args, const Block& block, Tiles& tiles) {
  for (uint32_t row = row_of(0); row < block.rows; row += tile_warps) {
    const uint32_t token = block.token(row), head = block.head(row);
    const float scale = args.scale * args.temperature.at(args.places[token].position);
    for (uint32_t chunk = 0; chunk < block.chunks; ++chunk) {
      const uint32_t d = chunk * tile_size + first_column();
      const float2 pair = rotate_head(args.format.keys, make_float2(after_rope(args, token, head, d) * scale,
                                                                    after_rope(args, token, head, d + 1) * scale));
      *reinterpret_cast<uint32_t*>(&tiles.queries[row][d]) = to_half_pair(pair.x, pair.y);
    }
  }
}

// Turns a page's scores into tiles.weights. A row of another sequence sees none of it.
__device__ __forceinline__ void update_softmax(const AttentionArgs& args, const Block& block, Place first,
                                               const Cells& scores, Running& running, Tiles& tiles) {
#pragma unroll
  for (uint32_t r = 0; r < warp_rows; ++r) {
    const uint32_t row = row_of(r);
    if (row >= block.rows) break;
    const Place place = args.places[block.token(row)];
    const float slope = args.slopes != nullptr ? args.slopes[block.head(row)] : 0;
    float pair[2];
    bool seen[2];
#pragma unroll
    for (uint32_t c = 0; c < 2; ++c) {
      const uint32_t position = first.position + first_column() + c;
      seen[c] = place.sequence == first.sequence && position >= first_seen(args, place.position) &&
                position <= place.position;
      pair[c] = seen[c] ? scores[r][c] - slope * static_cast<float>(place.position - position) : lowest;
    }
    float peak = fmaxf(running.peaks[r], fmaxf(pair[0], pair[1]));
    for (int distance = warp_lanes / 2; distance > 0; distance /= 2) {
      peak = fmaxf(peak, __shfl_xor_sync(all_lanes, peak, distance));
    }
    const float kept = __expf(running.peaks[r] - peak);
    const uint32_t weights = to_half_pair(seen[0] ? __expf(pair[0] - peak) : 0, seen[1] ? __expf(pair[1] - peak) : 0);
    *reinterpret_cast<uint32_t*>(&tiles.weights[row][first_column()]) = weights;
    running.peaks[r] = peak;
    running.totals[r] = running.totals[r] * kept + (low_half(weights) + high_half(weights));
#pragma unroll
    for (Cells& mix : running.mixes) {
      mix[r][0] *= kept;
      mix[r][1] *= kept;
    }
  }
}

// Pages [page, end_page) of a sequence of `length` tokens. Each tile is fetched while the one before is multiplied.
__device__ __forceinline__ void attend_pages(const AttentionArgs& args, const Block& block, uint32_t sequence,
                                             uint32_t length, uint32_t page, uint32_t end_page, Running& running,
                                             Tiles& tiles) {
  if (page >= end_page) return;
  const VectorFormat keys = args.format.keys, values = args.format.values;
  const uint8_t* start = page_of(args, sequence, page, block.kv_head);
  Fetched next = fetch(keys, start, 0, page_tokens);
  for (; page < end_page; ++page) {
    const uint8_t* later = page_of(args, sequence, min(page + 1, end_page - 1), block.kv_head);
    const uint32_t written = length - page * page_tokens;
    Cells scores = {};
    for (uint32_t chunk = 0; chunk < block.chunks; ++chunk) {
      stage(keys, next, tiles);
      const bool last = chunk + 1 == block.chunks;
      next = last ? fetch(values, start + keys.bytes(), 0, written) : fetch(keys, start, chunk + 1, page_tokens);
      multiply(&tiles.queries[0][chunk * tile_size], query_stride, block.rows, tiles, scores);
    }
    update_softmax(args, block, {sequence, page * page_tokens}, scores, running, tiles);
#pragma unroll
    for (uint32_t chunk = 0; chunk < max_chunks; ++chunk) {
      if (chunk >= block.chunks) break;
      stage(values, next, tiles);
      if (chunk + 1 < block.chunks) {
        next = fetch(values, start + keys.bytes(), chunk + 1, written);
      } else if (page + 1 < end_page) {
        next = fetch(keys, later, 0, page_tokens);
      }
      multiply(&tiles.weights[0][0], half_stride, block.rows, tiles, running.mixes[chunk]);
    }
    start = later;
  }
}

// As many as the grid has, but no more than any of the block's tokens sees pages.
__device__ __forceinline__ uint32_t splits_of(const AttentionArgs& args, const Block& block) {
  uint32_t splits = 1;
  for (uint32_t token = block.token(0); splits < gridDim.z && token <= block.token(block.rows - 1); ++token) {
    const uint32_t position = args.places[token].position;
    splits = max(splits, position / page_tokens + 1 - first_seen(args, position) / page_tokens);
  }
  return min(splits, gridDim.z);
}

// A row's first partial. Each has the peak, the total, and then the mix.
__device__ __forceinline__ float* partials_of(const AttentionArgs& args, const Block& block, uint32_t row) {
  return args.partials + (block.token(row) * args.heads + block.head(row)) * gridDim.z * partial_size(args.head_size);
}

__device__ __forceinline__ void save_partials(const AttentionArgs& args, const Block& block, const Running& running) {
#pragma unroll
  for (uint32_t r = 0; r < warp_rows; ++r) {
    if (row_of(r) >= block.rows) break;
    auto* saved =
        reinterpret_cast<float2*>(partials_of(args, block, row_of(r)) + blockIdx.z * partial_size(args.head_size));
    if (first_column() == 0) saved[0] = make_float2(running.peaks[r], running.totals[r]);
#pragma unroll
    for (uint32_t chunk = 0; chunk < max_chunks; ++chunk) {
      const uint32_t d = chunk * tile_size + first_column();
      if (d < args.format.values.size)
        saved[1 + d / 2] = make_float2(running.mixes[chunk][r][0], running.mixes[chunk][r][1]);
    }
  }
}

// In a fixed order, whichever block does it.
__device__ __forceinline__ void merge_partials(const AttentionArgs& args, const Block& block, uint32_t splits,
                                               Running& running) {
  running = {};
#pragma unroll
  for (uint32_t r = 0; r < warp_rows; ++r) {
    if (row_of(r) >= block.rows) break;
    const auto* saved = reinterpret_cast<const float2*>(partials_of(args, block, row_of(r)));
    const uint32_t stride = partial_size(args.head_size) / 2;
    running.peaks[r] = lowest;
#pragma unroll 4
    for (uint32_t split = 0; split < splits; ++split) {
      running.peaks[r] = fmaxf(running.peaks[r], __ldcg(saved + split * stride).x);
    }
#pragma unroll 4
    for (uint32_t split = 0; split < splits; ++split) {
      const float2 part = __ldcg(saved + split * stride);
      const float weight = __expf(part.x - running.peaks[r]);
      running.totals[r] += weight * part.y;
#pragma unroll
      for (uint32_t chunk = 0; chunk < max_chunks; ++chunk) {
        const uint32_t d = chunk * tile_size + first_column();
        if (d >= args.format.values.size) break;
        const float2 mix = __ldcg(saved + split * stride + 1 + d / 2);
        running.mixes[chunk][r][0] += weight * mix.x;
        running.mixes[chunk][r][1] += weight * mix.y;
      }
    }
  }
}

__device__ __forceinline__ void write_outputs(const AttentionArgs& args, const Block& block, const Running& running) {
#pragma unroll
  for (uint32_t r = 0; r < warp_rows; ++r) {
    if (row_of(r) >= block.rows) break;
    const uint32_t head = block.head(row_of(r));
    const float null_share = args.null_logits != nullptr ? __expf(args.null_logits[head] - running.peaks[r]) : 0;
    const float scale = 1 / (running.totals[r] + null_share);
    float* out = args.out + (size_t{block.token(row_of(r))} * args.heads + head) * args.head_size;
    const auto gate = [&](uint32_t d) {
      if (args.gates == nullptr) return 1.F;
      return RouterRule::logistic(
          args.gates[size_t{block.token(row_of(r))} * args.qkv_stride + head * args.head_size + d]);
    };
#pragma unroll
    for (uint32_t chunk = 0; chunk < max_chunks; ++chunk) {
      if (chunk >= block.chunks) break;
      const float2 mix =
          rotate_head(args.format.values, make_float2(running.mixes[chunk][r][0], running.mixes[chunk][r][1]));
      const uint32_t d = chunk * tile_size + first_column();
      if (d < args.head_size) out[d] = mix.x * scale * gate(d);
      if (d + 1 < args.head_size) out[d + 1] = mix.y * scale * gate(d + 1);
    }
  }
}

}  // namespace attention

extern "C" __global__ void normalize_qk(QkNormArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  const uint32_t query_runs = args.queries / args.query_run;
  const bool query = blockIdx.x < query_runs, value = blockIdx.x + 1 == gridDim.x;
  const uint32_t size = value ? args.keys : query ? args.query_run : args.key_run;
  float* x = args.qkv + size_t{blockIdx.y} * args.stride +
             (query ? blockIdx.x * size : args.queries + (blockIdx.x - query_runs) * args.key_run);
  float energy = 0;
  for (uint32_t i = threadIdx.x; i < size; i += blockDim.x) energy += x[i] * x[i];
  const Normalizer normalizer(query ? args.query_norm : args.key_norm, block_sum(energy), 0, size);
  for (uint32_t i = threadIdx.x; i < size; i += blockDim.x) {
    const float normed = value ? x[i] : normalizer(x[i], i);
    x[i] = args.limit > 0 && fabsf(normed) > args.limit ? copysignf(args.limit, normed) : normed;
  }
}

extern "C" __global__ void append_kv(AttentionArgs args) { attention::append(args, blockIdx.x, blockIdx.y); }

extern "C" __global__ void __launch_bounds__(block_threads, 2) attend(AttentionArgs args) {
  using namespace attention;
  __shared__ Tiles tiles;
  __shared__ bool last_to_arrive;
  launch_dependents();
  wait_for_previous_kernel();

  const Block block(args);
  const uint32_t split = blockIdx.z, splits = splits_of(args, block);
  if (split >= splits) return;
  if (args.tokens == 1 && split + 1 == splits) append(args, 0, block.kv_head);  // others may write the same bytes
  load_queries(args, block, tiles);
  __syncthreads();

  Running running = {};
#pragma unroll
  for (float& peak : running.peaks) peak = lowest;
  const uint32_t end_token = block.token(block.rows - 1) + 1;
  for (uint32_t token = block.token(0); token < end_token;) {  // a run of one sequence at a time
    const Place place = args.places[token];
    uint32_t length = place.position;
    for (; token < end_token && args.places[token].sequence == place.sequence; ++token) ++length;
    const uint32_t first = first_seen(args, place.position) / page_tokens;
    const uint32_t pages = (length + page_tokens - 1) / page_tokens - first;
    attend_pages(args, block, place.sequence, length, first + pages * split / splits,
                 first + pages * (split + 1) / splits, running, tiles);
  }
#pragma unroll
  for (uint32_t r = 0; r < warp_rows; ++r) {
    if (row_of(r) < block.rows) running.totals[r] = warp_sum(running.totals[r]);
  }

  if (splits > 1) {  // the last block to arrive merges them all
    save_partials(args, block, running);
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
      last_to_arrive = atomicInc(args.arrivals + blockIdx.x * gridDim.y + blockIdx.y, splits - 1) == splits - 1;
    }
    __syncthreads();
    if (!last_to_arrive) return;
    __threadfence();
    merge_partials(args, block, splits, running);
  }
  write_outputs(args, block, running);
}

}  // namespace hotrow::gpu
