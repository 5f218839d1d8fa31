#pragma once

#include <string_view>

namespace hotrow::gpu {

// Compiled kernels. Versions of CUDA are 1000 * major + 10 * minor.
struct DeviceCode {
  const void* fatbin = nullptr;  // null in a build without nvcc
  std::string_view targets;      // "sm_89 sm_90 compute_90"
  int toolkit_version = 0;
  size_t bytes = 0;  // of the fatbin

  // Cubins run on any driver of their toolkit's major version.
  int oldest_driver_version() const { return toolkit_version / 1000 * 1000; }
};

DeviceCode embedded_device_code();

}  // namespace hotrow::gpu
