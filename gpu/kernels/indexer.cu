#include "gpu/kernels/attention_heads.h"
#include "gpu/kernels/indexer.h"

namespace hotrow::gpu {
namespace indexer {

__device__ __forceinline__ uint32_t page_blocks(const IndexerArgs& args) { return page_tokens / args.block; }

__device__ __forceinline__ uint32_t page_number(const IndexerArgs& args, Place place) {
  return args.page_tables[place.sequence * args.table_size + place.position / page_tokens];
}

__device__ __forceinline__ uint16_t* page_of(const IndexerArgs& args, Place place) {
  return args.cache + size_t{page_number(args, place)} * (page_tokens + page_blocks(args)) * args.size;
}

__device__ __forceinline__ uint16_t* key_of_position(const IndexerArgs& args, Place place) {
  return page_of(args, place) + place.position % page_tokens * args.size;
}

// Of the block that has this place. Its elements lie page_blocks() apart.
__device__ __forceinline__ uint16_t* key_of_block(const IndexerArgs& args, Place place) {
  return page_of(args, place) + page_tokens * args.size + place.position % page_tokens / args.block;
}

__device__ __forceinline__ uint32_t whole_blocks(const IndexerArgs& args, Place place) {
  return (place.position + 1) / args.block;
}

// Those of the round's token with this number.
__device__ __forceinline__ float* scores_of(const IndexerArgs& args, uint32_t index) {
  return args.scores + size_t{index} * args.table_size * page_blocks(args);
}

// Takes the vector that `read(i)` gives through its norm and RoPE, to `write(i, value)`. The block's one warp calls it.
template <class Read, class Write>
__device__ __forceinline__ void normalize_and_rotate(const IndexerArgs& args, const Norm& norm, const float* angles,
                                                     Read read, Write write) {
  float* vector = dynamic_shared<float>();
  float energy = 0;
  for (uint32_t i = threadIdx.x; i < args.size; i += warp_lanes) {
    vector[i] = read(i);
    energy += vector[i] * vector[i];
  }
  const Normalizer normalizer(norm, warp_sum(energy), 0, args.size);
  for (uint32_t i = threadIdx.x; i < args.size; i += warp_lanes) vector[i] = normalizer(vector[i], i);
  __syncwarp();
  const attention::Rope rope{angles + blockIdx.x * args.angle_stride, args.pairs, args.adjacent != 0, args.size};
  for (uint32_t i = threadIdx.x; i < args.size; i += warp_lanes) write(i, rope.element(vector, i));
}

// The sum over the threads before this one. Every thread of the block calls it.
__device__ __forceinline__ uint32_t sum_before(uint32_t value) {
  __shared__ uint32_t warp_totals[warp_lanes];
  const uint32_t lane = threadIdx.x % warp_lanes, warp = threadIdx.x / warp_lanes;
  uint32_t sum = value;
  for (uint32_t distance = 1; distance < warp_lanes; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(all_lanes, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  if (lane == warp_lanes - 1) warp_totals[warp] = sum;
  __syncthreads();
  sum += warp_sum(lane < warp ? warp_totals[lane] : 0);
  __syncthreads();
  return sum - value;
}

// The lowest score that is kept, and how many of the blocks that have exactly that score are.
struct Cutoff {
  uint32_t bits;
  uint32_t ties;
};

// A radix selection, from the top byte down. No score is negative, so they sort as their bits do.
__device__ __forceinline__ Cutoff find_cutoff(const float* scores, uint32_t count, uint32_t kept) {
  __shared__ uint32_t bins[radix_bins];  // the highest byte's first
  __shared__ Cutoff found;
  Cutoff cutoff{0, kept};
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < radix_bins) bins[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
      const uint32_t byte = (__float_as_uint(scores[i]) ^ cutoff.bits) >> shift;
      if (byte < radix_bins) atomicAdd(&bins[radix_bins - 1 - byte], 1U);  // its higher bytes are the cutoff's
    }
    __syncthreads();
    const uint32_t own = threadIdx.x < radix_bins ? bins[threadIdx.x] : 0, higher = sum_before(own);
    if (higher < cutoff.ties && higher + own >= cutoff.ties)
      found = {cutoff.bits | (radix_bins - 1 - threadIdx.x) << shift, cutoff.ties - higher};
    __syncthreads();
    cutoff = found;
  }
  return cutoff;
}

// Calls `keep(rank, block)` for the best blocks, ranked by position. Of two that tie, the earlier wins.
template <class Keep>
__device__ __forceinline__ void for_each_best(const float* scores, uint32_t count, uint32_t kept, Keep keep) {
  const Cutoff cutoff = find_cutoff(scores, count, kept);
  const uint32_t share = (count + blockDim.x - 1) / blockDim.x, first = threadIdx.x * share,
                 end = min(count, first + share);
  uint32_t above = 0, ties = 0;
  for (uint32_t block = first; block < end; ++block) {
    above += __float_as_uint(scores[block]) > cutoff.bits ? 1 : 0;
    ties += __float_as_uint(scores[block]) == cutoff.bits ? 1 : 0;
  }
  uint32_t earlier_ties = sum_before(ties), rank = sum_before(above) + min(earlier_ties, cutoff.ties);
  for (uint32_t block = first; block < end; ++block) {
    const uint32_t bits = __float_as_uint(scores[block]);
    if (bits > cutoff.bits || (bits == cutoff.bits && earlier_ties < cutoff.ties)) {
      keep(rank, block);
      ++rank;
    }
    if (bits == cutoff.bits) ++earlier_ties;
  }
}

}  // namespace indexer

// It also prepares the queries.
extern "C" __global__ void __launch_bounds__(warp_lanes) append_index_keys(IndexerArgs args) {
  wait_then_launch_dependents();
  const size_t token = blockIdx.x;
  const float* inputs = args.inputs + token * args.stride;
  if (blockIdx.y == 0) {
    uint16_t* key = indexer::key_of_position(args, args.places[token]);
    for (uint32_t i = threadIdx.x; i < args.size; i += warp_lanes)
      key[i] = float_to_half(inputs[args.heads * args.size + i]);
    return;
  }
  const uint32_t head = blockIdx.y - 1;
  const size_t group = token * index_head_groups(args.heads) + head / index_heads_at_once;
  float* query = args.queries + group * args.size * index_heads_at_once + head % index_heads_at_once;
  indexer::normalize_and_rotate(
      args, args.query_norm, args.angles,
      [&](uint32_t i) { return head < args.heads ? inputs[head * args.size + i] : 0; },
      [&](uint32_t i, float value) { query[i * index_heads_at_once] = value; });
}

extern "C" __global__ void __launch_bounds__(warp_lanes) pool_index_keys(IndexerArgs args) {
  wait_then_launch_dependents();
  const Place place = args.places[blockIdx.x];
  if ((place.position + 1) % args.block != 0) return;
  const uint16_t* keys = indexer::key_of_position(args, {place.sequence, place.position + 1 - args.block});
  uint16_t* pooled = indexer::key_of_block(args, place);
  const auto mean = [&](uint32_t i) {
    float sum = 0;
#pragma unroll 4
    for (uint32_t position = 0; position < args.block; ++position) sum += half_to_float(keys[position * args.size + i]);
    return sum / static_cast<float>(args.block);
  };
  indexer::normalize_and_rotate(args, args.key_norm, args.block_angles, mean, [&](uint32_t i, float value) {
    pooled[i * indexer::page_blocks(args)] = float_to_half(value);
  });
}

// A thread has one block at a time. Neighbours' keys lie side by side, and a warp's loads of a query are one.
extern "C" __global__ void __launch_bounds__(score_threads, 8) score_blocks(IndexerArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  const size_t token = args.first_token + blockIdx.y;
  const Place place = args.places[token];
  const uint32_t blocks = indexer::whole_blocks(args, place), groups = index_head_groups(args.heads);
  const uint32_t step = indexer::page_blocks(args);
  if (blocks <= args.kept_blocks) return;
  for (uint32_t block = blockIdx.x * score_threads + threadIdx.x; block < blocks; block += gridDim.x * score_threads) {
    const uint16_t* key = indexer::key_of_block(args, {place.sequence, block * args.block});
    float score = 0;
    for (uint32_t group = 0; group < groups; ++group) {
      const float4* queries = reinterpret_cast<const float4*>(args.queries) + (token * groups + group) * args.size;
      float4 sums = make_float4(0, 0, 0, 0);
#pragma unroll 16
      for (uint32_t i = 0; i < args.size; ++i) {
        const float x = half_to_float(__ldcg(key + i * step));
        const float4 query = queries[i];
        sums = make_float4(fmaf(query.x, x, sums.x), fmaf(query.y, x, sums.y), fmaf(query.z, x, sums.z),
                           fmaf(query.w, x, sums.w));
      }
      score += fmaxf(sums.x, 0) + fmaxf(sums.y, 0) + fmaxf(sums.z, 0) + fmaxf(sums.w, 0);
    }
    indexer::scores_of(args, blockIdx.y)[block] = score;
  }
}

extern "C" __global__ void __launch_bounds__(widest_block) list_positions(IndexerArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  const size_t token = args.first_token + blockIdx.x;
  const Place place = args.places[token];
  const uint32_t blocks = indexer::whole_blocks(args, place);
  const bool selects = blocks > args.kept_blocks;
  // The list ends with every position from some point on: the unfinished block, or all.
  const uint32_t selected = selects ? args.kept_blocks * args.block : 0,
                 first_of_rest = selects ? blocks * args.block : 0;
  const uint32_t rest = selects || args.lists_all != 0 ? place.position + 1 - first_of_rest : 0;
  const auto list = [&](uint32_t entry, uint32_t position) {
    args.lists.rows[token * args.lists.stride + entry] =
        indexer::page_number(args, {place.sequence, position}) * page_tokens + position % page_tokens;
  };
  for (uint32_t i = threadIdx.x; i < rest; i += blockDim.x) list(selected + i, first_of_rest + i);
  if (threadIdx.x == 0) args.lists.lengths[token] = selected + rest;
  if (!selects) return;
  indexer::for_each_best(indexer::scores_of(args, blockIdx.x), blocks, args.kept_blocks,
                         [&](uint32_t rank, uint32_t block) {
                           for (uint32_t i = 0; i < args.block; ++i)
                             list(rank * args.block + i, block * args.block + i);
                         });
}

}  // namespace hotrow::gpu
