#pragma once

#include "scheduler/plan/planner.h"

namespace hotrow {

// What the host must allocate, beside the mapped weights.
struct HostMemory {
  uint64_t cache = 0;
  uint64_t activations = 0;

  uint64_t total() const { return cache + activations; }
};
// A null plan means that the CPU runs everything.
HostMemory host_memory(const Model& model, Capacity capacity, size_t batch, const Plan* plan = nullptr);
uint64_t host_weight_bytes(const Model& model, const Plan* plan);

}  // namespace hotrow
