#pragma once

#include "gpu/kernels/operands.h"

// Kernels that cross to and from pinned host memory.
namespace hotrow::gpu {

// A block for each token.
struct LoadBatchArgs {
  const float* host_residual;  // [tokens, length]
  const float* host_angles;    // [tokens, head_size]
  const uint32_t* host_position;
  float* residual;
  float* angles;
  uint32_t* position;
  float* energy;  // [tokens, energy_parts]
  uint32_t length;
  uint32_t head_size;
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
