#pragma once

#include "cpu/kernels/kernels.h"
#include "runtime/base/buffer.h"
#include "runtime/decoder/kv_cache.h"

namespace hotrow::cpu {

// Writes the key or the value of one position. `start` is that of the head's keys or values in the position's page.
void store_vector(const Kernels& kernels, const VectorFormat& format, std::span<const float> given, size_t position,
                  uint8_t* start);

// The host's bytes of a KV cache. A page costs memory once it is written.
class CachePages {
 public:
  explicit CachePages(const CacheLayout& layout);

  uint8_t* head(size_t layer, Page page, size_t kv_head) const;
  void copy(size_t layer, std::span<const PageCopy> copies) const;

 private:
  const CacheLayout& layout_;
  std::vector<Buffer<uint8_t>> layers_;  // each [pages, kv_heads] of HeadFormat
};

}  // namespace hotrow::cpu
