#pragma once

#include "gpu/kernels/attention.h"

// An indexer (see IndexerSpec) in four steps. It keeps each position's key, pools those of each block that ends, scores
// the blocks, and lists the positions that each token attends to.
namespace hotrow::gpu {

// Its queries are kept as float4, of four heads each. Heads past the last are zero.
constexpr uint32_t index_heads_at_once = 4;
HOTROW_SHARED constexpr uint32_t index_head_groups(uint32_t heads) {
  return (heads + index_heads_at_once - 1) / index_heads_at_once;
}
// A token has a score for each block of the context, so a batch is scored and listed in rounds of this many.
constexpr uint32_t index_round_tokens = 32;
constexpr uint32_t score_threads = 128;
constexpr uint32_t radix_bins = 256;

// append_index_keys has the grid [tokens, 1 + heads in whole groups], and pool_index_keys has [tokens]. In both a block
// is one warp, with `size` floats of dynamic shared memory.
// score_blocks has [any number, the round's tokens].
// list_positions has [the round's tokens], and radix_bins threads or more.
struct IndexerArgs {
  const float* inputs;  // [tokens, stride]: each head's query, then the key
  uint32_t stride;
  uint32_t heads;
  uint32_t size;
  uint32_t block;        // positions
  uint32_t kept_blocks;  // the budget
  Norm query_norm;
  Norm key_norm;
  const float* angles;        // [tokens, angle_stride]: `pairs` cosines, then the sines
  const float* block_angles;  // likewise, of the first position of the block that the token ends
  uint32_t angle_stride;
  uint32_t pairs;
  uint32_t adjacent;

  const Place* places;          // [tokens]
  const uint32_t* page_tables;  // [sequences, table_size]
  uint32_t table_size;
  uint16_t* cache;  // halves. A page is [page_tokens, size] for its positions, then [size, blocks] for its blocks

  float* queries;        // [tokens, groups of heads, size, index_heads_at_once]
  uint32_t first_token;  // of the round
  float* scores;         // [index_round_tokens, the blocks in table_size pages]
  uint32_t lists_all;    // a token that leaves out no position also gets a list, not an empty one
  PositionLists lists;
};

}  // namespace hotrow::gpu
