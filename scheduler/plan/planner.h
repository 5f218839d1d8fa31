#pragma once

#include <memory>
#include <optional>

#include "predictor/placement/placement.h"
#include "runtime/decoder/backend.h"
#include "scheduler/plan/costs.h"

namespace hotrow {

constexpr float usual_neuron_share = 0.2F;  // for a model whose neurons have not been counted

// What a token's reads depend on, beside the frequencies in the model.
struct Workload {
  size_t position = 0;
  double head_refined_share = 0.03;
  std::vector<double> neuron_row_share;  // [layers] of a picked neuron's rows, those that are read; empty for all

  double neuron_rows_in(size_t layer) const { return neuron_row_share.empty() ? 1 : neuron_row_share[layer]; }
};

// Predictions for one decoded token.
struct Forecast {
  struct Reads {
    double cpu = 0;
    double gpu = 0;
  };
  double cpu_bytes_per_token = 0;
  double gpu_bytes_per_token = 0;
  double seconds = 0;
  double cpu_only_seconds = 0;
  std::vector<Reads> layers;  // and then the head
};

// The position that a plan suits best: the middle of the context, unless that is longer than most uses of it.
size_t planned_position(size_t context);

// Its forecast is for that position.
struct Plan : Forecast {
  Placement placement;
  uint64_t gpu_bytes = 0;          // all that will be allocated on the card, at most
  uint64_t gpu_weight_bytes = 0;   // those of them that the host need not hold
  uint64_t pinned_tile_bytes = 0;  // on the host, for streaming
  MachineRates rates;              // by which that was planned
};

// The least budget that gives the GPU anything to do.
uint64_t least_budget(const Model& model);

struct PlanRequest {
  Capacity capacity;
  uint64_t budget = 0;
  bool split_neurons = true;     // if false, those of a NeuronFfn all stay on the CPU
  size_t gpu_layers = SIZE_MAX;  // that the GPU may lead, at most; 1 or more
  size_t streamed_batch = 0;     // as in Placement
};

// Places a model by the read frequencies in it. Returns nothing below least_budget().
std::optional<Plan> plan_split(const Model& model, const PlanRequest& request, const CostModel& costs = {});

// The same for many budgets. `model` must outlive it.
class Planner {
 public:
  Planner(const Model& model, Capacity capacity, bool split_neurons, const CostModel& costs = {},
          size_t streamed_batch = 0);

  std::optional<Plan> split(uint64_t budget, size_t most_layers = SIZE_MAX) const;
  // As llama.cpp splits: the head if it fits, and as many of the last layers as fit whole with their KV cache.
  std::optional<Plan> whole_layers(uint64_t budget) const;
  // As its --n-cpu-moe splits: all but the experts, and all the experts of as many of the last layers as fit.
  std::optional<Plan> experts_by_layer(uint64_t budget) const;

  struct Items;

 private:
  Plan empty_plan(uint64_t budget) const;
  Plan fill(Plan plan, uint64_t budget, bool with_neurons, bool with_head, size_t first_expert_layer = 0) const;

  const Model& model_;
  Capacity capacity_;
  bool split_neurons_;
  CostModel costs_;
  size_t streamed_batch_;
  std::shared_ptr<const Items> items_;
};

// By the frequencies in `model`, which need not be those that the placement was made for.
Forecast forecast(const Model& model, const Placement& placement, const Workload& workload, const CostModel& costs);
// Bytes for each token: of the head, and of the layers without their KV cache.
double head_reads(const Model& model, double refined_share);
double layer_reads(const Model& model, const Workload& workload);

}  // namespace hotrow
