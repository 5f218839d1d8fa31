#pragma once

#include <vector>

#include "predictor/placement/observer.h"
#include "runtime/model/model.h"

namespace hotrow {

// Counts how often each neuron's predictor picks it: what placement goes by.
class NeuronCounter final : public ProductObserver {
 public:
  explicit NeuronCounter(const Model& model)
      : model_(model), tokens_(model.layers.size()), picks_(model.layers.size()) {}

  void observe(const ProductSpec& /*product*/, size_t /*expert*/, std::span<const MatrixUse> /*uses*/) override {}
  void observe_neurons(size_t layer, std::span<const float> /*input*/, std::span<const float> scores) override {
    const float threshold = model_.layers[layer].neurons->threshold;
    ++tokens_[layer];
    picks_[layer].resize(scores.size());
    for (size_t neuron = 0; neuron < scores.size(); ++neuron)
      picks_[layer][neuron] += static_cast<uint32_t>(scores[neuron] >= threshold);
  }

  const std::vector<uint32_t>& picks(size_t layer) const { return picks_[layer]; }
  // [neurons] the share of the tokens.
  std::vector<float> frequencies(size_t layer) const {
    std::vector<float> shares(picks_[layer].begin(), picks_[layer].end());
    for (float& share : shares) share /= static_cast<float>(tokens_[layer]);
    return shares;
  }

 private:
  const Model& model_;
  std::vector<uint64_t> tokens_;              // [layers]
  std::vector<std::vector<uint32_t>> picks_;  // [layers, neurons]
};

}  // namespace hotrow
