#pragma once

#include "scheduler/plan/planner.h"

namespace hotrow {

// Gives a pack's plan a price for each device, if that is predicted to be faster. With `many_clients`, no price or
// choice may depend on where experts have moved.
void choose_device_prices(const Model& model, bool many_clients, Plan& plan, const CostModel& costs = {});

}  // namespace hotrow
