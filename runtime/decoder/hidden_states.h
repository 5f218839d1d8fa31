#pragma once

#include "runtime/base/buffer.h"
#include "runtime/decoder/kv_cache.h"
#include "runtime/weights/scalar.h"

namespace hotrow {

// A model's Batch::hidden at each position, which an MTP head starts from. They lie in pages with the numbers of
// the KV cache's, so sequences share and take back both alike. The model must have layers without a window.
class HiddenStates {
 public:
  HiddenStates(const CacheLayout& layout, size_t width);
  static uint64_t bytes(const CacheLayout& layout, size_t width);

  // Around each run of the cache's backend. The batch has its `hidden` rows.
  void before(const KvCache& cache, const Batch& batch);
  void after(const KvCache& cache, const Batch& batch);

  // Fills rows[positions, width], from the position `first` on.
  void read(const SequenceState& state, size_t first, std::span<float> rows) const;

 private:
  BFloat* row_of(Page page, size_t position) const;

  size_t group_;
  size_t width_;
  size_t pages_;
  Buffer<BFloat> values_;          // [pages, page_tokens, width]
  std::vector<Page> first_pages_;  // [sequences] the part-filled one that the batch goes on in, or no_page
};

}  // namespace hotrow
