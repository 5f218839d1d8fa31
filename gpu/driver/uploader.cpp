#include "gpu/driver/uploader.h"

#include <algorithm>
#include <cstring>

namespace hotrow::gpu {

Uploader::Uploader(Context& context)
    : staging_(context, staging_bytes, "copying weights"), stream_(context), drained_{Event(context), Event(context)} {}

void Uploader::copy(const void* device, Bytes source) {
  constexpr size_t half_bytes = staging_bytes / 2;
  auto* target = static_cast<std::byte*>(const_cast<void*>(device));
  while (!source.empty()) {
    if (used_ == half_bytes) {
      stream_.record(drained_.at(half_));
      half_ = 1 - half_;
      used_ = 0;
      drained_.at(half_).synchronize();
    }
    const size_t count = std::min(source.size(), half_bytes - used_);
    std::byte* staged = staging_.host(half_ * half_bytes + used_);
    std::memcpy(staged, source.data(), count);
    stream_.copy_to_device(target, staged, count);
    used_ += count;
    target += count;
    source = source.subspan(count);
  }
}

}  // namespace hotrow::gpu
