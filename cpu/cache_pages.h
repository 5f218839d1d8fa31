#pragma once

#include "cpu/kernels/kernels.h"
#include "runtime/base/buffer.h"
#include "runtime/decoder/kv_cache.h"

namespace hotrow::cpu {

// Writes the key or the value of one position. `start` is that of the head's keys or values in the position's page.
void store_vector(const Kernels& kernels, const VectorFormat& format, std::span<const float> given, size_t position,
                  uint8_t* start);

enum class CachePart { keys, values };

// The host's bytes of a KV cache. A page costs memory once it is written.
//
// A layer is [slabs, keys then values, kv_heads, slab_pages]. A sequence mostly takes consecutive pages, so a head is
// read in long runs, which is a third faster than page by page. Slabs keep the part in use together, for huge pages.
class CachePages {
 public:
  explicit CachePages(const CacheLayout& layout);

  uint8_t* at(size_t layer, CachePart part, size_t kv_head, Page page) const;
  // Makes `to` a head's part of a page that holds these blocks of the layer's indexer, from the sequence with `table`.
  void gather(size_t layer, CachePart part, size_t kv_head, std::span<const Page> table,
              std::span<const uint32_t> blocks, uint8_t* to) const;
  void copy(size_t layer, std::span<const PageCopy> copies) const;

 private:
  const CacheLayout& layout_;
  std::vector<Buffer<uint8_t>> layers_;
};

inline const VectorFormat& format_of(const HeadFormat& head, CachePart part) {
  return part == CachePart::keys ? head.keys : head.values;
}

}  // namespace hotrow::cpu
