#pragma once

#include "cpu/kernels/kernels.h"
#include "runtime/generation/speculator.h"
#include "runtime/model/model.h"

namespace hotrow {

struct SpeculationPlan {
  Speculation speculation;
  std::string summary;  // for the load report
};

// Speculation is on wherever a few tokens share enough of a pass for it to pay.
SpeculationPlan plan_speculation(const Model& model, const cpu::Kernels& kernels, bool on_gpu);
SpeculationPlan no_speculation(std::string_view reason);

}  // namespace hotrow
