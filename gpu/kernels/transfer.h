#pragma once

#include "gpu/kernels/operands.h"
#include "gpu/kernels/recurrent.h"

// Kernels that cross to and from pinned host memory.
namespace hotrow::gpu {

// A block for each token, with a thread for each angle or more.
struct LoadBatchArgs {
  const float* host_residual;  // [tokens, length]
  const float* host_angles;    // [tokens, angle_count]
  const Place* host_places;
  float* residual;
  float* angles;
  Place* places;
  float* energy;  // [tokens, energy_size]
  uint32_t length;
  uint32_t angle_count;
  const StateRun* host_runs;  // [run_count], which is no more than the tokens
  StateRun* runs;
  uint32_t run_count;
};

// Gives the CPU what it needs for its share of a product. The grid is [width / block_threads, input rows].
struct PublishArgs {
  Uses uses;
  Input input;
  Selection selection;
  uint32_t tokens;
  float* host_inputs;          // [rows, width]
  ExpertChoice* host_choices;  // [uses]
  bool* host_sinks;            // [tokens]
};

// The plain read that measures the card's bandwidth. Any grid will do.
struct ReadMemoryArgs {
  const void* memory;
  uint64_t vectors;  // of 16 bytes
  uint32_t* total;
};

}  // namespace hotrow::gpu
