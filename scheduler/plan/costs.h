#pragma once

#include <cstddef>

// What the planners assume of a machine.
namespace hotrow {

// Only the ratios steer a plan, so the defaults, a mid-range desktop, serve for any machine and make plans repeatable.
struct CostModel {
  double cpu_bytes_per_second = 40e9;
  double gpu_bytes_per_second = 400e9;
  double gpu_step_seconds = 8e-6;   // for each product or attention, however small
  double handover_seconds = 25e-6;  // more, if the CPU has a share of it
  // The first rate is for the layers' products. These are for the rest.
  double cpu_cache_bytes_per_second = cpu_bytes_per_second;
  double cpu_head_bytes_per_second = cpu_bytes_per_second;
  // What each further token of a batch adds to the time of weights that it shares. Both are rough.
  double cpu_further_token_share = 0.1;
  double gpu_further_token_share = 0.3;
  double cpu_layer_seconds = 0;  // norms and activations, in a layer that the CPU leads
};

// What decides how a split prefills. Each is for all of the CPU's threads, or the whole card.
struct MachineRates {
  double cpu_products_per_second = 0;  // of weights by tokens
  double cpu_bytes_per_second = CostModel().cpu_bytes_per_second;
  double gpu_bytes_per_second = CostModel().gpu_bytes_per_second;
  double stream_bytes_per_second = 12e9;  // the slower of gathering into pinned memory, and the bus
  bool measured = false;

  static MachineRates usual(size_t threads) { return {0.2e12 * static_cast<double>(threads)}; }
};

}  // namespace hotrow
