#pragma once

#include <span>

#include "gpu/kernels/recurrent.h"
#include "runtime/decoder/recurrent_state.h"

namespace hotrow::gpu {

// What launches need to know of a batch's StateRuns. The defaults are those of one token.
struct StateSchedule {
  uint32_t runs = 1;
  uint32_t runs_at_once = 1;  // all of them, unless one touches a state that another writes
  uint32_t longest_run = 1;   // in tokens
};

// Groups a batch's updates into `runs`, which has room for one for each token.
StateSchedule schedule_states(std::span<const StateUpdate> updates, StateRun* runs);

}  // namespace hotrow::gpu
