#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>

#include "gpu/model/device.h"
#include "predictor/placement/expert_demand.h"
#include "predictor/placement/skip_budget.h"

namespace hotrow {

// Swaps experts between the devices as the conversation changes. A thread of its own copies them while tokens run.
// Moves take effect at fixed token counts, not when the copy happens to end, so that a run repeats exactly.
class ExpertMover {
 public:
  ExpertMover(const Model& model, Placement& placement, gpu::Device& device);
  ExpertMover(const ExpertMover&) = delete;
  ~ExpertMover();

  void observe(size_t layer, std::span<const ExpertChoice> choices);
  // After each batch, with the GPU idle. Throws what the copying thread met.
  void after_batch(size_t tokens);
  size_t moves_made() const { return moves_made_; }

 private:
  void start_moves();
  void finish_moves();
  void copy_in_background();

  const Model& model_;
  Placement& placement_;
  gpu::Device& device_;
  ExpertDemand demand_;
  std::optional<SkipBudget> budget_;  // if the CPU's price follows the moves
  std::span<const ExpertMove> in_transit_;
  size_t tokens_ = 0;  // since the last round started
  size_t moves_made_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool copying_ = false;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace hotrow
