#pragma once

#include "runtime/generation/drafted_backend.h"
#include "runtime/generation/speculator.h"
#include "runtime/tokenizer/tokenizer.h"
#include "scheduler/engine/devices.h"

namespace hotrow {

struct DraftCosts {
  PassCosts passes{};
  float step = 0;      // of a model or a head that drafts, in passes of one token
  std::string origin;  // for the report
};

// A loaded model, and the model that drafts for it if there is one.
struct DraftSetup {
  const Machine& machine;
  const Tokenizer& tokenizer;
  const Model& model;
  const Devices& devices;
  Backend& backend;
  const Model* drafter = nullptr;
  const Devices* drafters_devices = nullptr;
  DraftedBackend* drafted = nullptr;  // then `backend` is this too
};

// Measured once for a machine and a model, and kept, so that a seed repeats its answer. Where they cannot be measured
// or kept, they are the planner's. Measuring uses the backend's first sequence, and leaves it empty.
DraftCosts find_draft_costs(const DraftSetup& setup, Reporter& reporter);

}  // namespace hotrow
