#pragma once

#include <array>

#include "gpu/driver/memory.h"
#include "gpu/driver/stream.h"
#include "runtime/base/file.h"

namespace hotrow::gpu {

// Copies pageable memory to the card on a stream of its own, through a small pinned buffer whose halves take turns.
class Uploader {
 public:
  static constexpr size_t staging_bytes = 8 << 20;

  explicit Uploader(Context& context);

  // `source` may change once this returns.
  void copy(const void* device, Bytes source);
  // Waits until everything has arrived.
  void finish() const { stream_.synchronize(); }

 private:
  PinnedBuffer staging_;
  Stream stream_;
  std::array<Event, 2> drained_;
  size_t half_ = 0;
  size_t used_ = 0;  // of that half
};

}  // namespace hotrow::gpu
