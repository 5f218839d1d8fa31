#pragma once

#include <cstddef>
#include <string_view>

#include "gpu/driver/context.h"

namespace hotrow::gpu {

// Memory on the card, aligned to 256 bytes and not cleared. Size 0 is allowed and allocates nothing.
// Freeing may wait for all queued work.
class DeviceBuffer {
 public:
  DeviceBuffer() = default;
  // `purpose` completes "allocating 2 GiB for ...".
  DeviceBuffer(Context& context, size_t bytes, std::string_view purpose);

  size_t size() const { return memory_ ? memory_.get_deleter().device_bytes : 0; }
  // For kernels and copies: the host must not read through it.
  template <class T = std::byte>
  T* device(size_t byte_offset = 0) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(memory_.get()) + byte_offset);
  }

 private:
  Owned memory_;
};

// Page-locked host memory, not cleared. Copies to and from it do not block, and kernels reach it over PCIe.
class PinnedBuffer {
 public:
  PinnedBuffer() = default;
  PinnedBuffer(Context& context, size_t bytes, std::string_view purpose);

  size_t size() const { return memory_ ? size_ : 0; }
  template <class T = std::byte>
  T* host(size_t byte_offset = 0) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(memory_.get()) + byte_offset);
  }
  template <class T = std::byte>
  T* device(size_t byte_offset = 0) const {
    return reinterpret_cast<T*>(device_ + byte_offset);
  }

 private:
  Owned memory_;
  std::byte* device_ = nullptr;
  size_t size_ = 0;
};

}  // namespace hotrow::gpu
