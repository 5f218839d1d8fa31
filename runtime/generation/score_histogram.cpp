#include "runtime/generation/score_histogram.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace hotrow {

ScoreHistogram::ScoreHistogram(std::span<const float> scores, float best) : best_(best) {
  struct Sums {
    double weight, moment;  // the second of the distance
  };
  std::array<Sums, bins + 1> sums{};  // the last is for the tokens that are too far to count
  constexpr size_t run = 256;
  for (size_t first = 0; first < scores.size(); first += run) {
    const size_t count = std::min(run, scores.size() - first);
    const float* own = &scores[first];
    std::array<int, run> indices;
    std::array<float, run> weights, moments;
#pragma omp simd
    for (size_t i = 0; i < count; ++i) {
      // Integers order as positive floats do, and their minimum vectorises.
      const int distance_bits = std::min(std::bit_cast<int>(best - own[i]), std::bit_cast<int>(float{nats}));
      const auto distance = std::bit_cast<float>(distance_bits);
      indices[i] = static_cast<int>(distance * bins_per_nat);
      const float rest = distance - static_cast<float>(indices[i]) / bins_per_nat;
      weights[i] = 1 - rest * (1 - rest * (0.5F - rest * 0.1615F));  // exp(-rest), to 1e-6
      moments[i] = weights[i] * distance;
    }
    for (size_t i = 0; i < count; ++i) {
      sums[indices[i]].weight += weights[i];
      sums[indices[i]].moment += moments[i];
    }
  }
  double moment = 0;
  for (int bin = 0; bin < bins; ++bin) {
    const double scale = std::exp(-static_cast<double>(bin) / bins_per_nat);
    weights_[bin] = sums[bin].weight * scale;
    total_ += weights_[bin];
    moment += sums[bin].moment * scale;
  }
  expected_ = best - moment / total_;
}

float ScoreHistogram::floor_around(double centre, double share) const {
  constexpr double margin = 1e-5;  // for the rounding of the weights
  const int middle = std::min(static_cast<int>((best_ - centre) * bins_per_nat), bins - 1);
  double weight = 0;
  for (int radius = 0; middle + radius < bins; ++radius) {
    weight += weights_[middle + radius];
    if (radius > 0 && radius <= middle) weight += weights_[middle - radius];
    if (weight > (share + margin) * total_)
      return std::nextafter(static_cast<float>(centre - static_cast<double>(radius + 2) / bins_per_nat), -INFINITY);
  }
  return -INFINITY;
}

}  // namespace hotrow
