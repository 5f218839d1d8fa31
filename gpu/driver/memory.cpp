#include "gpu/driver/memory.h"

#include <fmt/core.h>

#include "gpu/driver/driver.h"
#include "gpu/driver/error.h"
#include "runtime/base/units.h"

namespace hotrow::gpu {

DeviceBuffer::DeviceBuffer(Context& context, size_t bytes, std::string_view purpose) {
  if (bytes == 0) return;
  cuda::Address address = 0;
  check(context.bind().cuMemAlloc(&address, bytes), "cuMemAlloc",
        fmt::format("allocating {} for {}", format_bytes(bytes), purpose));
  memory_ = context.own(
      reinterpret_cast<void*>(address),
      [](const Driver& driver, void* memory) { driver.cuMemFree(reinterpret_cast<cuda::Address>(memory)); }, bytes);
}

PinnedBuffer::PinnedBuffer(Context& context, size_t bytes, std::string_view purpose) : size_(bytes) {
  if (bytes == 0) return;
  const std::string action = fmt::format("pinning {} of host memory for {}", format_bytes(bytes), purpose);
  void* pinned = nullptr;
  check(context.bind().cuMemHostAlloc(&pinned, bytes, cuda::host_alloc_device_map), "cuMemHostAlloc", action);
  memory_ = context.own(pinned, [](const Driver& driver, void* memory) { driver.cuMemFreeHost(memory); });
  cuda::Address address = 0;
  check(context.bind().cuMemHostGetDevicePointer(&address, pinned, 0), "cuMemHostGetDevicePointer", action);
  device_ = reinterpret_cast<std::byte*>(address);
}

}  // namespace hotrow::gpu
