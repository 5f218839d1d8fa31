#include "predictor/selection/selection.h"

#include <cmath>

namespace hotrow {

Thresholds thresholds_for(const PackedMatrix::Header& matrix, float lambda) {
  const float unit = lambda * matrix.energy_unit;
  Thresholds thresholds;
  for (const codes::Code code : codes::all) thresholds.of[code] = std::sqrt(code_prices[code] * unit);
  return thresholds;
}

Thresholds thresholds_for(const PackedMatrix::Header& matrix, float lambda, const MatrixUse& use) {
  const float factor = threshold_factor(use.sink, use.weight);
  Thresholds thresholds = thresholds_for(matrix, lambda * use.price);
  for (float& threshold : thresholds.of) threshold *= factor;
  return thresholds;
}

}  // namespace hotrow
