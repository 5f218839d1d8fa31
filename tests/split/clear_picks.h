#pragma once

#include <cmath>

#include "cpu/device.h"
#include "tests/split/models.h"

// The devices' scores differ by their rounding. A random predictor knows nothing of its neurons' values, so a score
// that tips over the threshold adds or drops a whole neuron: the median KL is then 4e-4 to 3e-3, against 5e-5 without.
namespace hotrow::test {

class ScoreRecorder final : public ProductObserver {
 public:
  explicit ScoreRecorder(const LayerSpec& layer) : scores(layer.all_neurons()), layer_(layer.index) {}

  void observe(const ProductSpec& /*product*/, size_t /*expert*/, std::span<const MatrixUse> /*uses*/) override {}
  void observe_neurons(size_t layer, std::span<const float> /*input*/, std::span<const float> token_scores) override {
    for (size_t neuron = 0; layer == layer_ && neuron < token_scores.size(); ++neuron) {
      if (std::isfinite(token_scores[neuron])) scores[neuron].push_back(token_scores[neuron]);
    }
  }

  std::vector<std::vector<float>> scores;  // [neurons, the tokens that scored it]

 private:
  size_t layer_;
};

// The middle of the widest gap in the middle half of the scores; or below them all, if they are too few to have one.
inline float clearest_threshold(std::vector<float> scores) {
  std::ranges::sort(scores);
  if (scores.size() < 6) return scores.empty() ? 0 : scores.front() - 1;
  const auto gap_after = [&](size_t i) { return scores[i + 1] - scores[i]; };
  size_t widest = scores.size() / 4;
  for (size_t i = widest; i < 3 * scores.size() / 4; ++i) widest = gap_after(i) > gap_after(widest) ? i : widest;
  return scores[widest] + gap_after(widest) / 2;
}

// Shifts each neuron's score, so that some of these tokens pick it, some do not, and none is close to the threshold.
inline Model with_clear_picks(Model model, std::span<const Token> tokens, const std::vector<Feed>& feeds) {
  for (const LayerSpec& layer : model.config.specs) {
    std::optional<NeuronFfn>& ffn = model.layers[layer.index].neurons;
    if (!ffn) continue;
    ScoreRecorder recorder(layer);
    cpu::Device cpu(test_team(), model, tokens.size(), tokens.size());
    cpu.set_observer(&recorder);
    logits_of(model, cpu, tokens, feeds);
    std::vector<float>& bias = ffn->expand.parts.front().bias;
    bias.resize(layer.all_neurons());
    for (size_t neuron = 0; neuron < bias.size(); ++neuron)
      bias[neuron] += ffn->threshold - clearest_threshold(recorder.scores[neuron]);
  }
  return model;
}

}  // namespace hotrow::test
