#pragma once

#include <functional>
#include <optional>

#include "cpu/team.h"
#include "runtime/model/model.h"

namespace hotrow {

constexpr double default_max_kl = 0.05;

struct PackEstimate;

struct PackOptions {
  // With neither, the budget is default_max_kl. With `bits` alone, it is aimed for but not enforced.
  std::optional<double> max_kl;
  std::optional<double> bits;          // the whole file's size, for each parameter
  uint64_t memory_bytes = UINT64_MAX;  // what the file should fit in: RAM and VRAM together
  uint64_t vram_bytes = 0;
  Path kept_work;  // a folder that keeps the work for packs at other settings; or empty
  std::function<void(const PackEstimate&)> before_work;  // may throw, to refuse it
};

struct PackEstimate {
  uint64_t least_bytes = 0;
  uint64_t most_bytes = 0;
  uint64_t work_bytes = 0;  // needed beside the file while packing
  double seconds = 0;
};

// Times this CPU for a moment.
PackEstimate estimate_pack(cpu::Team& team, const ModelConfig& config, const PackOptions& options);
std::string describe(const PackEstimate& estimate);

// Writes `target`, working in the folder `target`.work or under `kept_work`, from where an interrupted call resumes.
// The caller holds a lock on `target`. `fingerprint` identifies the source's content.
void pack_model(cpu::Team& team, const Model& source, uint64_t fingerprint, const PackOptions& options,
                const Path& target, Reporter& reporter);

}  // namespace hotrow
