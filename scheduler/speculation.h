#pragma once

#include "runtime/decoder/speculator.h"
#include "scheduler/engine.h"

namespace hotrow {

struct SpeculationPlan {
  Speculation speculation;
  ReportLine line;  // for the load report
};

// Guessing is on wherever a few tokens share enough of a pass for it to pay.
SpeculationPlan plan_speculation(const Model& model, const cpu::Kernels& kernels, bool on_gpu);
SpeculationPlan plan_speculation(const Engine& engine, bool turned_off);

// A clause for an answer's line of figures; empty if there were none.
std::string describe_guesses(const Guesses& guesses);

}  // namespace hotrow
