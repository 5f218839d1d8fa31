#include "predictor/selection/selection.h"

#include <cmath>

namespace hotrow {
namespace {

// A plane costs 4 bits a weight. The coarse one removes 99% of a row's energy from the error, the fine one 0.65%.
constexpr float coarse_price = 4;
constexpr float fine_price = 620;

}  // namespace

Thresholds thresholds_for(const PackedMatrix::Header& matrix, float lambda) {
  const float unit = lambda * matrix.energy_unit;
  return {std::sqrt(coarse_price * unit), std::sqrt(fine_price * unit)};
}

Thresholds thresholds_for(const PackedMatrix::Header& matrix, float lambda, const MatrixUse& use) {
  const float factor = threshold_factor(use.sink, use.weight);
  const Thresholds unweighted = thresholds_for(matrix, lambda);
  return {unweighted.coarse * factor, unweighted.fine * factor};
}

}  // namespace hotrow
