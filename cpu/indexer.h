#pragma once

#include <vector>

#include "cpu/team.h"
#include "runtime/base/buffer.h"
#include "runtime/decoder/kv_cache.h"

namespace hotrow::cpu {

// Keeps the keys of each IndexerSpec beside the pages of the KV cache, and picks the blocks that tokens attend to.
class Indexer {
 public:
  // All three must outlive it.
  Indexer(Team& team, const Model& model, const KvCache& cache, size_t max_batch);

  // For the batch that the cache has begun. `angles` has each token's ModelConfig::rope_angles().
  void select(size_t layer, const Batch& batch, RowsView angles, RowsView qkv);
  // Ascending, and then the unfinished block. Only for a token whose position IndexerSpec::selects().
  const uint32_t* blocks(size_t token) const { return &selected_[token * most_selected_]; }

 private:
  struct Keys {
    Buffer<std::byte> of_positions;  // [pages, page_tokens] as they come. A sequence can be cut inside a block
    Buffer<std::byte> of_blocks;     // [pages, the blocks of a page] after the mean, the norm and RoPE
  };

  std::byte* key_of_position(Page page, size_t position) const;
  std::byte* key_of_block(Page page, size_t block) const;
  std::span<const Page> pages_of(Place place) const { return cache_.sequence(place.sequence).pages(shape_->group); }
  void copy_pages() const;
  void prepare(Vector norm, const float* angles, float* head) const;
  void finish_block(Place last, size_t thread) const;
  void score(Place place, const float* queries, size_t first_page, size_t end_page, uint64_t* ranks) const;
  void keep_best(Place place, uint64_t* ranks, uint32_t* blocks) const;

  Team& team_;
  const Model& model_;
  const KvCache& cache_;
  std::vector<Keys> keys_;  // [layers]
  size_t layer_ = 0;        // in select()
  const CacheLayout::Layer* shape_ = nullptr;
  size_t most_blocks_;
  size_t most_selected_;
  Rows block_angles_;          // [threads]
  Buffer<uint64_t> ranks_;     // [a few tokens, most_blocks_] a score's bits, then what breaks ties
  Buffer<uint32_t> selected_;  // [tokens, most_selected_]
};

}  // namespace hotrow::cpu
