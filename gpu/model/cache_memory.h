#pragma once

#include "gpu/driver/arena.h"
#include "gpu/driver/memory.h"
#include "gpu/driver/stream.h"
#include "predictor/placement/placement.h"
#include "runtime/decoder/kv_cache.h"

namespace hotrow::gpu {

// The card's bytes of a KV cache, for the layers whose mixers it runs: pages or recurrent states. Also its copy of the
// page tables.
class CacheMemory {
 public:
  // `cache` must outlive it. With `streams`, the layers that are visitors share room for the pages of one.
  CacheMemory(Context& context, const KvCache& cache, const Placement& placement, bool streams);

  // Whether the host keeps the layer's cache, and sends it to the card for a streamed batch.
  static bool is_visitor(const CacheLayout& layout, const Placement& placement, size_t layer);

  // What one layer takes of the arena, at most.
  static uint64_t footprint(const CacheLayout& layout, size_t layer);
  static uint64_t visitors_footprint(const CacheLayout& layout, const Placement& placement);
  // On the host: for all the pages that a batch can write in one of them.
  static uint64_t visitors_pinned_bytes(const CacheLayout& layout, const Placement& placement);
  void lay_out(Arena& arena);

  const CacheLayout& layout() const { return cache_.layout(); }
  uint8_t* pages(size_t layer) const { return pages_[layer]; }                              // [pages, kv_heads]
  const Page* tables(size_t layer) const { return tables_[layout().layers[layer].group]; }  // [sequences, table_size]
  float* states(size_t layer) const { return reinterpret_cast<float*>(pages_[layer]); }     // in place of pages
  // An indexer's, as in IndexerArgs. Its pages follow those of the keys and values, and have the same numbers.
  uint16_t* index_pages(size_t layer) const;
  float* index_scores() const { return index_scores_; }

  // Queues the copies of pages that the batch calls for, and sends what has changed in its sequences' tables. The last
  // batch must have ended.
  void begin(const Batch& batch, Stream& stream);

 private:
  void send_table(size_t group, size_t sequence, Stream& stream);

  const KvCache& cache_;
  const Placement& placement_;
  bool streams_;
  std::vector<uint8_t*> pages_;    // [layers]
  std::vector<Page*> tables_;      // [groups]; null for one that the card has no layer of
  float* index_scores_ = nullptr;  // which all the layers share
  PinnedBuffer sent_;              // [groups, sequences, table_size] as the card has them
};

}  // namespace hotrow::gpu
