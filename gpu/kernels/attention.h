#pragma once

#include "gpu/kernels/operands.h"

namespace hotrow::gpu {

// append_kv has the grid [kv_heads, tokens]. attend has [heads, tokens, splits of the positions].
constexpr uint32_t min_split_positions = 128;
struct AttentionArgs {
  const float* qkv;  // [tokens, qkv_stride]
  uint32_t qkv_stride;
  const float* angles;       // [tokens, cosines then sines]
  const uint32_t* position;  // of the first token
  uint16_t* keys;            // [kv_heads, context, cache_stride] halves
  uint16_t* values;
  uint32_t heads;
  uint32_t kv_heads;
  uint32_t head_size;
  uint32_t cache_stride;  // head_size, padded to 8
  uint32_t context;
  uint32_t lanes;  // threads along a head: a power of two, each with 8 elements
  float scale;
  float* out;  // [tokens, heads * head_size]
  // With one token, attend also appends, and splits meet here.
  float* partials;     // [heads, splits, head_size + 2]
  uint32_t* arrivals;  // [heads], zero between launches
};

}  // namespace hotrow::gpu
