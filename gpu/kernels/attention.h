#pragma once

#include "gpu/kernels/operands.h"
#include "runtime/decoder/page_format.h"
#include "runtime/model/temperature.h"

namespace hotrow::gpu {

// A block's queries, of [tokens, the heads that share a KV head]. They share each key and value that is loaded.
constexpr uint32_t tile_rows = 32, wide_tile_rows = 16;
// attend takes heads up to the first size. attend_wide takes them, or latents, up to the second.
constexpr uint32_t narrow_head_size = 256, wide_head_size = 512;
constexpr uint32_t head_chunk = page_tokens;  // elements that are multiplied at a time
HOTROW_SHARED constexpr uint32_t chunks_in(uint32_t size) { return (size + head_chunk - 1) / head_chunk; }
constexpr uint32_t prompt_rows = 128;
constexpr uint32_t prompt_slab = 128;  // of a head's elements: those that one block of attend_prompt mixes
// A batch of a few tokens also splits the positions, into at most this many parts for each head in all.
constexpr uint32_t most_partials = 64;
HOTROW_SHARED uint32_t partial_size(uint32_t value_size) {
  return 2 + (value_size + cache_group - 1) / cache_group * cache_group;
}

// A vector for each token and head; or none, if `first` is null.
struct Heads {
  const float* first;
  uint32_t token_stride;
  uint32_t head_stride;

  HOTROW_SHARED const float* at(size_t token, size_t head) const {
    return first + token * token_stride + head * head_stride;
  }
};

// The positions that each token attends to, in order, where an indexer has chosen them. Each is given as a row of the
// cache: its page's number times page_tokens, plus its place in the page.
struct PositionLists {
  uint32_t* rows;  // [tokens, stride]
  uint32_t stride;
  uint32_t* lengths;  // [tokens]
};

// append_kv has the grid [tokens, kv_heads] of two warps. attend and attend_wide have [tiles of rows, kv_heads,
// splits]. prepare_queries has a warp for each token and head. attend_prompt follows it with [rows / prompt_rows,
// kv_heads, slabs], and needs sm_75. attend_listed has [tokens * each one's tiles of wide_tile_rows, kv_heads, splits].
struct AttentionArgs {
  Heads queries;
  Heads latent_queries;  // their products with the values add to the scores
  Heads keys;            // none if the layer reads another's cache
  Heads values;
  Heads gates;          // for each output, which its sigmoid multiplies
  uint32_t tokens;      // with one, attend also appends
  const float* angles;  // [tokens, angle_stride]: `pairs` cosines, then the sines
  uint32_t angle_stride;
  uint32_t pairs;
  uint32_t adjacent;            // RoPE pairs neighbours
  const Place* places;          // [tokens]
  uint8_t* cache;               // [pages, kv_heads] of `format`, which is not f32
  const uint32_t* page_tables;  // [sequences, table_size]
  uint32_t table_size;
  HeadFormat format;
  uint32_t heads;
  uint32_t kv_heads;
  uint32_t head_size;  // of queries and keys
  uint32_t value_size;
  float scale;
  QueryTemperature temperature;
  uint32_t window;           // 0 for none
  const float* slopes;       // [heads] for ALiBi; or null
  const float* null_logits;  // [heads] one more score, which has no value; or null
  float* out;                // [tokens, heads, value_size]
  uint32_t* query_halves;    // [tokens, heads, scored chunks] of pairs, from prepare_queries
  // With an indexer. The kernels that take no lists stop after so many positions, and are wrong for later tokens.
  uint32_t most_positions = UINT32_MAX;
  PositionLists lists;
  uint32_t listed_block;  // the positions come in aligned blocks of this many, of which the last may be cut short
  // Where splits meet.
  float* partials;     // [tokens, heads, splits, partial_size]
  uint32_t* arrivals;  // [tiles, kv_heads], zero between launches
};

}  // namespace hotrow::gpu
