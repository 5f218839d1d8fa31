#include "scheduler/split/expert_mover.h"

#include <utility>

namespace hotrow {

ExpertMover::ExpertMover(const Model& model, Placement& placement, gpu::Device& device)
    : model_(model), placement_(placement), device_(device), demand_(model) {
  if (placement.prices.rule == DevicePrices::by_device) budget_.emplace(model, placement);
  thread_ = std::thread([this] { copy_in_background(); });
}

ExpertMover::~ExpertMover() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void ExpertMover::observe(size_t layer, std::span<const ExpertChoice> choices) {
  demand_.observe(layer, choices);
  if (budget_) budget_->observe(layer, choices);
}

void ExpertMover::after_batch(size_t tokens) {
  if (budget_) placement_.prices.cpu = budget_->cpu_price();
  tokens_ += tokens;
  const bool finish = !in_transit_.empty() && tokens_ >= ExpertDemand::transit_tokens;
  if (finish) finish_moves();
  const bool start = tokens_ >= ExpertDemand::round_tokens;
  if (start) start_moves();
  if (finish || (start && !in_transit_.empty())) device_.update_views();
}

void ExpertMover::start_moves() {
  tokens_ = 0;
  const std::lock_guard lock(mutex_);
  in_transit_ = demand_.plan(placement_);
  for (const ExpertMove& move : in_transit_) {
    LayerPlacement& layer = placement_.layers[move.layer];
    layer.set_resident(model_, move.layer, std::exchange(layer.frames[move.frame], move.expert), false);
  }
  copying_ = !in_transit_.empty();
  changed_.notify_all();
}

void ExpertMover::finish_moves() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !copying_; });
  if (failure_) std::rethrow_exception(failure_);
  for (const ExpertMove& move : in_transit_) {
    placement_.layers[move.layer].set_resident(model_, move.layer, move.expert, true);
  }
  moves_made_ += std::exchange(in_transit_, {}).size();
}

void ExpertMover::copy_in_background() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return copying_ || stopping_; });
    if (stopping_) return;
    try {  // the other thread takes the lock only to wait for this
      for (const ExpertMove& move : in_transit_) device_.weights().copy_expert(move.layer, move.frame, move.expert);
      device_.weights().finish_copies();
    } catch (...) {
      failure_ = std::current_exception();
    }
    copying_ = false;
    changed_.notify_all();
  }
}

}  // namespace hotrow
