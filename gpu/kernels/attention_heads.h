#pragma once

#include "gpu/kernels/attention.h"
#include "gpu/kernels/attention_tile.h"

// What both attention kernels do on either side of their products: RoPE, masks, pages, and the outputs' gates.
// A warp has a chunk of 64 of a head's elements at a time, with two neighbours in each lane.
namespace hotrow::gpu::attention {

constexpr float lowest = -1e30F;

// One position's RoPE.
struct Rope {
  const float* angles;  // `pairs` cosines, then the sines
  uint32_t pairs;
  bool adjacent;
  uint32_t size;  // of a head

  // Element d of a query or a key after it, with the first of every pair first; zero past the head's end.
  // It has no branches, so that the loads of several overlap.
  __device__ __forceinline__ float element(const float* x, uint32_t d) const {
    const bool rotated = d < 2 * pairs, second = d >= pairs;
    const uint32_t pair = second ? d - pairs : d;
    const uint32_t own = rotated && adjacent ? 2 * pair + (second ? 1 : 0) : d;
    const uint32_t other = adjacent ? own ^ 1 : second ? pair : d + pairs;
    const float value = d < size ? x[own] : 0, partner = rotated ? x[other] : 0;
    const float cosine = rotated ? angles[pair] : 1, sine = rotated ? angles[pairs + pair] : 0;
    return fmaf(value, cosine, (second ? partner : -partner) * sine);
  }
};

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

__device__ __forceinline__ uint8_t* head_in_page(const AttentionArgs& args, size_t number, uint32_t kv_head) {
  return args.cache + (number * args.kv_heads + kv_head) * args.format.bytes();
}

__device__ __forceinline__ uint8_t* page_of(const AttentionArgs& args, uint32_t sequence, uint32_t page,
                                            uint32_t kv_head) {
  return head_in_page(args, args.page_tables[sequence * args.table_size + page], kv_head);
}

// One KV head's part of a page.
struct CachedPage {
  const uint8_t* start;
  uint32_t written;   // positions
  HeadFormat format;  // a copy: reading it from the arguments each time makes `attend` spill

  __device__ __forceinline__ Fetched fetch_keys(const AttentionArgs& /*args*/, uint32_t chunk) const {
    return fetch(format.keys, start, chunk, page_tokens);
  }
  __device__ __forceinline__ Fetched fetch_values(const AttentionArgs& /*args*/, uint32_t chunk) const {
    return fetch(format.values, start + format.keys.bytes(), chunk, written);
  }
  // A block has too few loads of its own in flight to keep memory busy.
  __device__ __forceinline__ void prefetch() const {
    for (uint32_t offset = 128 * threadIdx.x; offset < format.bytes(); offset += 128 * block_threads)
      prefetch_line(start + offset);
  }
};

__device__ __forceinline__ float2 pair_after_rope(const AttentionArgs& args, uint32_t token, const float* head,
                                                  uint32_t chunk) {
  const uint32_t d = chunk * tile_size + first_column();
  const Rope rope{args.angles + token * args.angle_stride, args.pairs, args.adjacent != 0, args.head_size};
  return make_float2(rope.element(head, d), rope.element(head, d + 1));
}

// Of a value, or of a latent query.
__device__ __forceinline__ float2 plain_pair(const AttentionArgs& args, const float* head, uint32_t chunk) {
  const uint32_t d = chunk * tile_size + first_column();
  return make_float2(d < args.value_size ? head[d] : 0, d + 1 < args.value_size ? head[d + 1] : 0);
}

// A score sums over the chunks of the keys, and with latents over those of the values too.
__device__ __forceinline__ uint32_t scored_chunks(const AttentionArgs& args) {
  return chunks_in(args.head_size) + (args.latent_queries.first != nullptr ? chunks_in(args.value_size) : 0);
}

template <bool MayBeLatent>
__device__ __forceinline__ bool is_latent(const AttentionArgs& args, uint32_t chunk) {
  return MayBeLatent && args.latent_queries.first != nullptr && chunk >= chunks_in(args.head_size);
}

template <bool MayBeLatent, class Page>
__device__ __forceinline__ Fetched fetch_scored(const AttentionArgs& args, const Page& page, uint32_t chunk) {
  if (!is_latent<MayBeLatent>(args, chunk)) return page.fetch_keys(args, chunk);
  return page.fetch_values(args, chunk - chunks_in(args.head_size));
}

template <bool MayBeLatent>
__device__ __forceinline__ void stage_scored(const AttentionArgs& args, uint32_t chunk, const Fetched& fetched,
                                             Tile& tile) {
  if (is_latent<MayBeLatent>(args, chunk)) return stage(args.format.values, fetched, tile, true);
  stage(args.format.keys, fetched, tile);
}

__device__ __forceinline__ float query_scale(const AttentionArgs& args, uint32_t token) {
  return args.temperature.beta == 0 ? args.scale : args.scale * args.temperature.at(args.places[token].position);
}

// Calls `write(chunk, halves)` with the lane's pair of each scored chunk of a query. Several are loaded at once.
template <class Write>
__device__ __forceinline__ void prepare_query(const AttentionArgs& args, uint32_t token, uint32_t head, Write write) {
  constexpr uint32_t at_once = 4;
  const uint32_t key_chunks = chunks_in(args.head_size), chunks = scored_chunks(args);
  const float scale = query_scale(args, token);
  const auto finish = [&](const VectorFormat& format, uint32_t chunk, float2 pair) {
    pair = rotate_head(format, make_float2(pair.x * scale, pair.y * scale));
    write(chunk, to_half_pair(pair.x, pair.y));
  };
  for (uint32_t first = 0; first < key_chunks; first += at_once) {
    float2 pairs[at_once];
#pragma unroll
    for (uint32_t i = 0; i < at_once; ++i)
      pairs[i] = pair_after_rope(args, token, args.queries.at(token, head), first + i);
#pragma unroll
    for (uint32_t i = 0; i < at_once; ++i) {
      if (first + i < key_chunks) finish(args.format.keys, first + i, pairs[i]);
    }
  }
  for (uint32_t chunk = key_chunks; chunk < chunks; ++chunk) {
    finish(args.format.values, chunk, plain_pair(args, args.latent_queries.at(token, head), chunk - key_chunks));
  }
}

// A block's queries: up to `most_rows` of the [tokens, heads that share it] of one KV head.
struct Block {
  __device__ __forceinline__ Block(const AttentionArgs& args, uint32_t first, uint32_t most_rows)
      : sharing(args.heads / args.kv_heads),
        kv_head(blockIdx.y),
        first_row(first),
        rows(min(most_rows, args.tokens * sharing - first_row)),
        chunks(chunks_in(args.value_size)) {}

  __device__ __forceinline__ uint32_t token(uint32_t row) const { return (first_row + row) / sharing; }
  __device__ __forceinline__ uint32_t end_token() const { return token(rows - 1) + 1; }
  __device__ __forceinline__ uint32_t head(uint32_t row) const {
    return kv_head * sharing + (first_row + row) % sharing;
  }

  uint32_t sharing;
  uint32_t kv_head;
  uint32_t first_row;
  uint32_t rows;
  uint32_t chunks;  // of a value
};

__device__ __forceinline__ uint32_t first_seen(const AttentionArgs& args, uint32_t position) {
  return args.window > 0 && position >= args.window ? position + 1 - args.window : 0;
}

__device__ __forceinline__ bool sees(const AttentionArgs& args, Place query, Place key) {
  return query.sequence == key.sequence && key.position >= first_seen(args, query.position) &&
         key.position <= query.position;
}

// The pages that a block's tokens of one sequence see.
struct PageRun {
  uint32_t sequence;
  uint32_t length;  // of the sequence, up to the last of them
  uint32_t first_page;
  uint32_t end_page;

  __device__ __forceinline__ CachedPage page(const AttentionArgs& args, uint32_t index, uint32_t kv_head) const {
    return {page_of(args, sequence, index, kv_head), length - index * page_tokens, args.format};
  }
  __device__ __forceinline__ Place first_place(uint32_t index) const { return {sequence, index * page_tokens}; }
};

// Moves `token` past the consecutive tokens of its sequence. All of a sequence's rows see every run of it, so where it
// comes up several times in the block, only its last run has pages.
__device__ __forceinline__ PageRun next_run(const AttentionArgs& args, const Block& block, uint32_t& token) {
  const Place place = args.places[token];
  const auto is_same = [&](uint32_t other) { return args.places[other].sequence == place.sequence; };
  const uint32_t end = block.end_token();
  uint32_t first = place.position, length = place.position;
  for (uint32_t earlier = block.token(0); earlier < token; ++earlier) first -= is_same(earlier) ? 1 : 0;
  for (; token < end && is_same(token); ++token) ++length;
  bool comes_again = false;
  for (uint32_t later = token; later < end; ++later) comes_again |= is_same(later);
  const uint32_t first_page = first_seen(args, first) / page_tokens;
  return {place.sequence, length, first_page,
          comes_again ? first_page : (min(length, args.most_positions) + page_tokens - 1) / page_tokens};
}

// What turns a row's mix into its output.
__device__ __forceinline__ float mix_scale(const AttentionArgs& args, uint32_t head, float peak, float total) {
  return 1 / (total + (args.null_logits != nullptr ? __expf(args.null_logits[head] - peak) : 0));
}

__device__ __forceinline__ void write_mix(const AttentionArgs& args, size_t token, uint32_t head, uint32_t chunk,
                                          float2 mix) {
  mix = rotate_head(args.format.values, mix);
  float* out = args.out + (token * args.heads + head) * args.value_size;
  const uint32_t d = chunk * tile_size + first_column();
  if (d >= args.value_size) return;
  const bool has_second = d + 1 < args.value_size;
  if (args.gates.first != nullptr) {
    const float* gates = args.gates.at(token, head) + d;
    mix = make_float2(mix.x * RouterRule::logistic(gates[0]), mix.y * RouterRule::logistic(gates[has_second ? 1 : 0]));
  }
  out[d] = mix.x;
  if (has_second) out[d + 1] = mix.y;
}

}  // namespace hotrow::gpu::attention
