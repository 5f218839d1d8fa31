#pragma once

#include "scheduler/plan/planner.h"

// What drafts are predicted to cost, and where a drafter should live.
namespace hotrow {

// Of a batch that decodes so many tokens. They share the weights that all of them use, and read the union of their
// experts. A null plan means that the CPU runs everything.
double pass_seconds(const Model& model, const Plan* plan, size_t tokens, const CostModel& costs = {});

// For each token of an answer, with the best length of usual drafts, whose tokens take `step_seconds` each.
double drafted_seconds(const Model& model, const Plan* plan, double step_seconds, const CostModel& costs = {});

// For a drafter that follows a model with that capacity.
Capacity drafter_capacity(const Model& drafter, Capacity followed);

// How much of the budget to give a drafter, so that an answer with usual drafts ends soonest. None, if the weights
// that it would push off the card cost more than its drafts gain.
uint64_t plan_drafter_budget(const Model& model, const Model& drafter, const PlanRequest& request,
                             const CostModel& costs = {});

}  // namespace hotrow
