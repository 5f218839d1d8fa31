#pragma once

#include "gpu/kernels/operands.h"
#include "runtime/decoder/page_format.h"
#include "runtime/model/temperature.h"

namespace hotrow::gpu {

// A block's queries, of [tokens, the heads that share a KV head]. They share each key and value that is loaded.
constexpr uint32_t tile_rows = 32;
constexpr uint32_t prompt_rows = 128;
constexpr uint32_t prompt_slab = 128;  // of a head's elements: those that one block of attend_prompt mixes
// A batch of a few tokens also splits the positions, into at most this many parts for each head in all.
constexpr uint32_t most_split_tokens = 16, most_partials = 64;
HOTROW_SHARED uint32_t partial_size(uint32_t head_size) {
  return 2 + (head_size + cache_group - 1) / cache_group * cache_group;
}

// append_kv has the grid [tokens, kv_heads] of two warps. attend has [tiles of rows, kv_heads, splits].
// attend_prompt has [rows / prompt_rows, kv_heads, slabs], and needs sm_75.
struct AttentionArgs {
  const float* qkv;  // [tokens, qkv_stride]
  uint32_t qkv_stride;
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
  uint32_t head_size;
  float scale;
  QueryTemperature temperature;
  uint32_t window;           // 0 for none
  const float* slopes;       // [heads] for ALiBi; or null
  const float* null_logits;  // [heads] one more score, which has no value; or null
  const float* gates;        // [tokens, qkv_stride] for each output, which its sigmoid multiplies; or null
  float* out;                // [tokens, heads * head_size]
  // Where splits meet.
  float* partials;     // [tokens, heads, splits, partial_size]
  uint32_t* arrivals;  // [tiles, kv_heads], zero between launches
};

// Normalises runs of the queries and keys, and clamps them and the values. A block for each run, with the values as
// the last, by each token.
struct QkNormArgs {
  float* qkv;  // [tokens, stride]
  uint32_t stride;
  uint32_t queries;
  uint32_t keys;
  uint32_t query_run;  // the size of each norm
  uint32_t key_run;
  Norm query_norm;
  Norm key_norm;
  float limit;  // 0 for none
};

}  // namespace hotrow::gpu
