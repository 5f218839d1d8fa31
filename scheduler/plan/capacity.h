#pragma once

#include "scheduler/plan/planner.h"

namespace hotrow {

struct CapacityRequest {
  size_t context = 0;  // 0: as much as fits
  size_t sequences = 1;
  CacheTypes types;
  size_t draft_states = 0;
  size_t pool_tokens = 0;  // 0: as much as fits. Set only with a context
};

struct CapacityChoice {
  Capacity capacity;
  std::string reason;  // for the context, and for a pool that is smaller than all the sequences
};

// Grows the context, and then the KV pool, for as long as they fit the host's `memory` and cost a split little speed.
// `split` is null for the CPU alone; its capacity is not read.
CapacityChoice choose_capacity(const Model& model, const CapacityRequest& request, uint64_t memory,
                               const PlanRequest* split);

}  // namespace hotrow
