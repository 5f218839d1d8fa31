#pragma once

#include <functional>
#include <optional>

#include "runtime/base/error.h"
#include "runtime/base/file.h"

namespace hotrow {

struct PackEstimate;

struct PackOptions {
  // Without it, the budget is what Q4_K_M would cost. With `bits` alone, that is aimed for but not enforced.
  std::optional<double> max_kl;
  std::optional<double> bits;          // the whole file's size, for each parameter
  uint64_t memory_bytes = UINT64_MAX;  // what the file should fit in: RAM and VRAM together
  uint64_t vram_bytes = 0;
  Path kept_work;  // a folder that keeps the work for packs at other settings; or empty
  std::function<void(const PackEstimate&)> before_work;  // may throw, to refuse it

  bool is_default() const { return !max_kl && !bits; }
};

// The options cannot be met, so resuming with them would not help.
class Unattainable : public Error {
 public:
  using Error::Error;
};

}  // namespace hotrow
