#include "predictor/placement/expert_demand.h"

#include <algorithm>
#include <numeric>

namespace hotrow {
namespace {

constexpr float decay = 0.98F;  // for each token
// A move costs the host about as much as three reads of the expert, and counts overstate the future.
constexpr float least_gain = 5;

}  // namespace

ExpertDemand::ExpertDemand(const Model& model)
    : config_(model.config),
      experts_(config_.most_experts()),
      counts_(config_.layers * experts_),
      settled_(experts_),
      frame_order_(experts_) {
  for (size_t layer = 0; layer < config_.layers; ++layer) {
    const std::vector<Matrix>& experts = model.matrices(config_.specs[layer].gate_up());
    for (size_t e = 0; e < experts.size(); ++e) counts_[layer * experts_ + e] = use_frequency(experts[e]) / (1 - decay);
  }
  moves_.reserve(counts_.size());
}

void ExpertDemand::observe(size_t layer, std::span<const ExpertChoice> choices) {
  const std::span<float> counts = std::span(counts_).subspan(layer * experts_, experts_);
  const size_t used = config_.specs[layer].router().used;
  for (; !choices.empty(); choices = choices.subspan(used)) {
    for (float& count : counts) count = count > 1e-6F ? count * decay : 0;  // subnormals are slow
    for (const ExpertChoice& choice : choices.first(used)) ++counts[choice.expert];
  }
}

void ExpertDemand::plan_layer(uint32_t layer, std::span<const uint32_t> frames) {
  const float* counts = &counts_[layer * experts_];
  std::fill(settled_.begin(), settled_.end(), false);
  for (const uint32_t expert : frames) settled_[expert] = true;
  const std::span<uint32_t> coldest_first = std::span(frame_order_).first(frames.size());
  std::iota(coldest_first.begin(), coldest_first.end(), 0);
  std::sort(coldest_first.begin(), coldest_first.end(),
            [&](size_t a, size_t b) { return counts[frames[a]] < counts[frames[b]]; });
  for (const uint32_t frame : coldest_first) {
    ExpertMove best{layer, frame, 0, 0};
    for (uint32_t expert = 0; expert < experts_; ++expert) {
      const float gain = counts[expert] - counts[frames[frame]];
      if (!settled_[expert] && gain > best.gain) best = {layer, frame, expert, gain};
    }
    if (best.gain < least_gain) return;
    settled_[best.expert] = true;
    moves_.push_back(best);
  }
}

std::span<const ExpertMove> ExpertDemand::plan(const Placement& placement) {
  moves_.clear();
  for (auto layer = static_cast<uint32_t>(placement.first_gpu_layer); layer < config_.layers; ++layer) {
    plan_layer(layer, placement.layers[layer].frames);
  }
  // Copying is a few times slower than reading, so this many take about `transit_tokens` tokens.
  const size_t most =
      std::max<size_t>(1, (config_.layers - placement.first_gpu_layer) * config_.most_experts_used() / 4);
  std::sort(moves_.begin(), moves_.end(), [](const ExpertMove& a, const ExpertMove& b) { return a.gain > b.gain; });
  return std::span(moves_).first(std::min(most, moves_.size()));
}

}  // namespace hotrow
