#include "runtime/base/units.h"

#include <fmt/core.h>

#include <chrono>

namespace hotrow {

std::string format_bytes(uint64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (bytes >= GiB) return fmt::format("{:.2f} GiB", size / GiB);
  if (bytes >= MiB) return fmt::format("{:.1f} MiB", size / MiB);
  if (bytes >= KiB) return fmt::format("{:.1f} KiB", size / KiB);
  return fmt::format("{} B", bytes);
}

std::string format_duration(double seconds) {
  if (seconds < 100) return fmt::format("{:.0f} s", seconds);
  if (seconds < 6000) return fmt::format("{:.0f} min", seconds / 60);
  return fmt::format("{:.1f} h", seconds / 3600);
}

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace hotrow
