#pragma once

#include <vector>

#include "predictor/placement/placement.h"

namespace hotrow {

struct ExpertMove {
  uint32_t layer = 0;
  uint32_t frame = 0;
  uint32_t expert = 0;  // replaces the frame's
  float gain = 0;
};

// Which experts the conversation has wanted lately, and which moves that is worth.
class ExpertDemand {
 public:
  // Moves are planned every `round_tokens`. A frame is then empty for `transit_tokens`, while its new expert is copied.
  static constexpr size_t round_tokens = 8;
  static constexpr size_t transit_tokens = 2;

  // Starts from the frequencies that the model records.
  explicit ExpertDemand(const Model& model);

  // `choices` is [tokens, experts_used].
  void observe(size_t layer, std::span<const ExpertChoice> choices);

  // The best moves, no more than a round has time to copy. Valid until the next call; does not allocate.
  std::span<const ExpertMove> plan(const Placement& placement);

 private:
  void plan_layer(uint32_t layer, std::span<const uint32_t> frames);

  const ModelConfig& config_;
  size_t experts_;
  std::vector<float> counts_;  // [layers, experts] uses, decayed
  std::vector<bool> settled_;  // [experts] in a frame, or on its way to one
  std::vector<uint32_t> frame_order_;
  std::vector<ExpertMove> moves_;
};

}  // namespace hotrow
