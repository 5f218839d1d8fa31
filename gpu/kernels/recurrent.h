#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/base/shared.h"

// What the kernels of every recurrent mixer share: where a layer's states are, and which tokens update which.
namespace hotrow::gpu {

constexpr uint32_t no_state = UINT32_MAX;

// Neighbouring tokens of a batch that update one state. They start from state `from`, or from zeros if that is
// no_state, and leave their result in `to`.
struct alignas(16) StateRun {
  uint32_t from;
  uint32_t to;
  uint32_t first_token;
  uint32_t end_token;
};

// A block takes runs blockIdx.z, blockIdx.z + gridDim.z and so on. Where one run needs a state that another writes,
// gridDim.z is 1. A thread must then own the same floats of every state, so that it meets the runs in order.
struct RecurrentStates {
  float* pool;  // [states, state_floats]
  size_t state_floats;
  const StateRun* runs;  // in device memory, so that a recorded graph follows them
  uint32_t run_count;

  HOTROW_SHARED float* operator[](uint32_t state) const { return pool + state * state_floats; }
};

}  // namespace hotrow::gpu
