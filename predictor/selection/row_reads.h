#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "predictor/selection/selection.h"

namespace hotrow {

// What one use does with one row.
struct RowRead {
  size_t row;
  float coefficient;
  bool coarse;
  bool fine;
};

// Selection in plain terms, for everything that counts or replays what the kernels read.
template <class Visit>
void for_each_row_read(const PackedMatrix& matrix, float lambda, const MatrixUse& use, Visit visit) {
  const Thresholds thresholds = thresholds_for(matrix.header, lambda, use);
  const codes::Runs runs = matrix.runs();
  std::array<float, 256> means, scales;
  for (size_t first = 0; first < matrix.rows(); first += means.size()) {
    const size_t count = std::min(means.size(), matrix.rows() - first);
    to_floats(WeightType::bf16, std::as_bytes(matrix.row_mean.subspan(first)).data(), count, means.data());
    to_floats(WeightType::bf16, std::as_bytes(matrix.row_scale.subspan(first)).data(), count, scales.data());
    for (size_t i = 0; i < count; ++i) {
      const float coefficient = (use.input[matrix.row_input[first + i]] - means[i]) * scales[i];
      const auto row = static_cast<uint32_t>(first + i);
      const auto reads = [&](codes::Plane plane) {
        return row < runs.rows(plane) && std::fabs(coefficient) >= thresholds.of[runs.code_at(plane, row)];
      };
      visit(RowRead{row, coefficient, reads(codes::coarse), reads(codes::fine)});
    }
  }
}

}  // namespace hotrow
