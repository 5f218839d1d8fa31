#include "cpu/machine/limits.h"

#include <sys/resource.h>

#include <fstream>
#include <sstream>

#include "runtime/base/units.h"

namespace hotrow::cpu {
namespace {

// The value of a "Name: 123 kB" line.
uint64_t bytes_named(const Path& path, std::string_view name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(name)) return std::strtoull(line.c_str() + name.size(), nullptr, 10) * KiB;
  }
  return 0;
}

// The file's leading numbers. "max" and -1, which mean no limit, read as 0, and so does a missing file.
std::pair<uint64_t, uint64_t> numbers_in(const Path& path) {
  int64_t first = 0, second = 0;
  std::ifstream(path) >> first >> second;
  return {std::max<int64_t>(first, 0), std::max<int64_t>(second, 0)};
}

void tighten(Limits& limits, const Path& group) {
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    const uint64_t bytes = numbers_in(group / name).first;
    if (bytes > 0 && bytes < limits.memory()) limits.cgroup_memory = bytes;
  }
  const std::pair version1(numbers_in(group / "cpu.cfs_quota_us").first, numbers_in(group / "cpu.cfs_period_us").first);
  for (const auto& [quota, period] : {numbers_in(group / "cpu.max"), version1}) {
    if (quota == 0 || period == 0) continue;
    const double cpus = static_cast<double>(quota) / static_cast<double>(period);
    limits.cgroup_cpus = std::min(cpus, limits.cgroup_cpus.value_or(cpus));
  }
}

}  // namespace

Limits read_limits(const Path& root) {
  Limits limits{bytes_named(root / "proc/meminfo", "MemTotal:"), bytes_named(root / "proc/meminfo", "MemAvailable:")};
  std::ifstream groups(root / "proc/self/cgroup");
  std::string hierarchy, controllers, path;
  while (std::getline(groups, hierarchy, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path)) {
    Path group = root / "sys/fs/cgroup" / controllers;
    tighten(limits, group);
    for (const Path& part : Path(path).relative_path()) tighten(limits, group /= part);
  }
  return limits;
}

uint64_t peak_resident_bytes() { return bytes_named("/proc/self/status", "VmHWM:"); }

uint64_t bytes_read_from_disk() {
  constexpr uint64_t sector_bytes = 512;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<uint64_t>(usage.ru_inblock) * sector_bytes;
}

}  // namespace hotrow::cpu
