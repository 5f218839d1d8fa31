#include "predictor/calibration/sensitivity.h"

#include <algorithm>
#include <numeric>

namespace hotrow {
namespace {

constexpr double layer_prior_uses = 64;  // what the layer's mean counts for in each expert
constexpr float part_share = 0.2F;       // of each output's importance, that is its part's mean
constexpr float own_cost_share = 0.25F;  // of each use's cost; the rest is the mean

}  // namespace

Sensitivity::Sensitivity(const LayerSpec& layer) {
  for (const ProductSpec& product : layer.products) {
    layer_.push_back({.squares = std::vector<float>(product.outputs)});
    experts_.emplace_back(product.matrices, layer_.back());
    uses_.emplace_back(product.matrices);
  }
}

void Sensitivity::add(const ProductSpec& product, const OutputGradients& gradients) {
  const size_t outputs = product.outputs;
  for (size_t use = 0; use < gradients.uses; ++use) {
    const ExpertChoice choice = gradients.choices.empty() ? ExpertChoice{0, 1} : gradients.choices[use];
    const float *row = gradients.rows[use], weight = choice.weight * choice.weight;
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t n = 0; n < outputs; ++n) total += row[n] * row[n];
    uses_[product][choice.expert].push_back({total, weight});
    if (gradients.sinks[use / product.uses_per_token]) continue;
    for (Sums* sums : {&layer_[product], &experts_[product][choice.expert]}) {
      float* squares = sums->squares.data();
#pragma omp simd
      for (size_t n = 0; n < outputs; ++n) squares[n] += row[n] * row[n];
      sums->weight += weight;
      ++sums->uses;
    }
  }
}

std::vector<float> Sensitivity::importance(const ProductSpec& product, size_t expert,
                                           std::span<const size_t> parts) const {
  const Sums &own = experts_[product][expert], &layer = layer_[product];
  const double prior = layer_prior_uses / std::max(layer.uses, 1.0);
  const double weight = std::max(own.weight + prior * layer.weight, 1e-30);
  std::vector<float> result;
  for (const size_t size : parts) {
    const size_t first = result.size();
    const double layer_mean =
        std::reduce(&layer.squares[first], &layer.squares[first] + size, 0.0) / static_cast<double>(size);
    for (size_t n = first; n < first + size; ++n) {
      // Experts share the residual's dimensions, but not their neurons.
      const double expected = product.routed && product.to == Port::neurons ? layer_mean : layer.squares[n];
      result.push_back(static_cast<float>((own.squares[n] + prior * expected) / weight));
    }
    const std::span part = std::span(result).subspan(first);
    const float mean = std::reduce(part.begin(), part.end()) / static_cast<float>(size);
    for (float& value : part) value += part_share * (mean - value);
  }
  return result;
}

std::vector<float> Sensitivity::costs(const ProductSpec& product, size_t expert) const {
  const Sums& layer = layer_[product];
  const double ordinary = std::reduce(layer.squares.begin(), layer.squares.end(), 0.0) / layer.weight;
  std::vector<float> result;
  for (const Use& use : uses_[product][expert]) {
    const float own = ordinary > 0 ? static_cast<float>(std::min(use.squares / ordinary, 1e6)) : use.weight;
    result.push_back(use.weight + own_cost_share * (own - use.weight));
  }
  return result;
}

}  // namespace hotrow
