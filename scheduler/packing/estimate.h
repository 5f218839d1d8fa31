#pragma once

#include "cpu/team.h"
#include "runtime/model/model.h"
#include "scheduler/packing/options.h"

namespace hotrow {

struct PackEstimate {
  uint64_t least_bytes = 0;
  uint64_t most_bytes = 0;
  uint64_t work_bytes = 0;  // needed beside the file while packing
  double seconds = 0;
  std::string size_note;  // what fitting the machine costs; or empty
};

// Times this CPU for a moment. Throws what size_limit() does.
PackEstimate estimate_pack(cpu::Team& team, const ModelConfig& config, const PackOptions& options);
std::string describe(const PackEstimate& estimate);

size_t expected_trials(const ModelConfig& config);

}  // namespace hotrow
