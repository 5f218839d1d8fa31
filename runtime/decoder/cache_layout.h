#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "runtime/decoder/page_format.h"
#include "runtime/model/model.h"

namespace hotrow {

// By default f16, but f32 in an exact run: that is the reference, and f16's rounding can tip a router's near ties.
struct CacheTypes {
  std::optional<CacheType> keys;
  std::optional<CacheType> values;
};
std::string_view name_of(CacheType type);

// What a backend has room for.
struct Capacity {
  size_t context = 0;  // tokens in each sequence, at most
  size_t sequences = 1;
  size_t pool_tokens = SIZE_MAX;  // in all the sequences together; it is raised to `context`
  CacheTypes types;
  size_t draft_states = 0;  // of a recurrent model: one for each draft token under way, in all the sequences
};

static_assert(page_tokens % IndexerSpec::max_block == 0);

// A windowed layer keeps this many positions more than it reads, so that a sequence can always take back a few tokens.
constexpr size_t rewind_tokens = 64;
// The older windows that a sequence may keep as checkpoints: this many or this size, but at least one.
constexpr size_t most_checkpoint_windows = 4;
constexpr uint64_t most_checkpoint_bytes = uint64_t{256} << 20;
// Likewise its snapshots of recurrent state. The fewest serve a system message, and three places near a prompt's end.
constexpr size_t least_snapshots = 4, most_snapshots = 8;

// Each costs a copy of the state, in memory and in time.
constexpr size_t usual_draft_states = 3;

// The shape of a model's KV cache. Layers with the same window form a group, and share its page numbers. A
// recurrent layer's pages are empty: it has states instead, whose numbers all such layers share.
struct CacheLayout {
  static constexpr size_t usual_max_batch = 512;

  struct Group {
    size_t window = 0;            // 0 if it keeps every position
    size_t pages = 0;             // in its pool. A windowed group has enough for every sequence at once
    size_t checkpoint_pages = 0;  // that one sequence may keep behind its window
  };
  struct Layer {
    size_t group = 0;
    size_t window = 0;  // the positions that a token sees, its own included; 0 for all
    size_t kv_heads = 0;
    HeadFormat head;
    IndexerSpec indexer;
    uint64_t state_bytes = 0;  // of one recurrent state, with the n-grams' convolution
    bool owns_pages = true;    // or it reads those of its AttentionSpec::cache_source

    uint64_t page_bytes() const { return kv_heads * head.bytes(); }
    // An indexer keeps a key for each position of a page, and one for each of its blocks.
    WeightType index_type() const { return head.keys.type == CacheType::f32 ? WeightType::f32 : WeightType::f16; }
    uint64_t index_key_bytes() const { return bytes_for(index_type(), indexer.size); }
    size_t page_blocks() const { return page_tokens / indexer.block; }
    uint64_t index_page_bytes() const { return (page_tokens + page_blocks()) * index_key_bytes(); }

    size_t first_seen(size_t position) const { return window_start(window, position); }
    uint64_t bytes_seen(size_t position) const {
      if (indexer.selects(position)) {
        return indexer.selected_positions(position) * page_bytes() / page_tokens +
               indexer.whole_blocks(position) * index_key_bytes();
      }
      return (position + 1 - first_seen(position)) * page_bytes() / page_tokens + state_bytes;
    }
  };

  CacheLayout(const Model& model, Capacity its_capacity, size_t max_batch = usual_max_batch);

  size_t table_size() const;  // pages in a whole context
  bool is_recurrent() const { return snapshots > 0; }
  size_t states() const { return is_recurrent() ? capacity.sequences * (1 + snapshots) + capacity.draft_states : 0; }
  size_t most_draft_tokens() const {
    return is_recurrent() ? capacity.draft_states : rewind_tokens;
  }  // under way at once
  size_t pages(size_t layer) const { return layers[layer].owns_pages ? groups[layers[layer].group].pages : 0; }
  uint64_t bytes(size_t layer) const {
    const Layer& shape = layers[layer];
    return pages(layer) * (shape.page_bytes() + shape.index_page_bytes()) + states() * shape.state_bytes;
  }
  uint64_t bytes() const;

  Capacity capacity;  // with the pool and the types settled
  std::vector<Group> groups;
  std::vector<Layer> layers;
  size_t snapshots = 0;                // of its recurrent state, that one sequence may keep
  size_t short_rope_limit = SIZE_MAX;  // LongRoPE: a longer sequence takes the long factors, for all its tokens
};

}  // namespace hotrow
