#include "scheduler/plan/pricing.h"

#include "predictor/placement/skip_budget.h"

namespace hotrow {
namespace {

// A smaller gain is within the error of the forecast.
constexpr double least_gain = 0.02;

}  // namespace

void choose_device_prices(const Model& model, bool many_clients, Plan& plan, const CostModel& costs) {
  if (!model.packing || plan.cpu_bytes_per_token == 0) return;
  Placement priced = plan.placement;
  const bool moves = priced.moves_experts(model.config);
  priced.prices.rule = moves && many_clients ? DevicePrices::except_experts : DevicePrices::by_device;
  priced.prices.nudge = moves && !many_clients ? model.packing->nudge : 0;
  priced.prices.cpu = SkipBudget(model, priced).cpu_price();

  const Workload workload{.position = planned_position(priced.capacity.context)};
  const Forecast after = forecast(model, priced, workload, costs);
  const double share = after.seconds / forecast(model, plan.placement, workload, costs).seconds;
  if (share > 1 - least_gain) return;
  plan.placement.prices = priced.prices;
  plan.seconds *= share;
  plan.cpu_bytes_per_token = after.cpu_bytes_per_token;
  plan.gpu_bytes_per_token = after.gpu_bytes_per_token;
  plan.layers = after.layers;
}

}  // namespace hotrow
