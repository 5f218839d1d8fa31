#pragma once

#include <cstdint>
#include <optional>

#include "runtime/base/file.h"

namespace hotrow::cpu {

// What the system lets this process use. The cgroup figures are the tightest along its path, version 1 or 2.
struct Limits {
  uint64_t installed_memory = 0;
  uint64_t available_memory = 0;
  std::optional<uint64_t> cgroup_memory;
  std::optional<double> cgroup_cpus;

  uint64_t memory() const { return std::min(installed_memory, cgroup_memory.value_or(UINT64_MAX)); }
  // Of that, what other programs leave for now. No result may depend on it.
  uint64_t memory_left() const { return std::min(memory(), available_memory); }
};

// `root` holds proc/ and sys/.
Limits read_limits(const Path& root = "/");

uint64_t peak_resident_bytes();
uint64_t bytes_read_from_disk();  // by this process

}  // namespace hotrow::cpu
