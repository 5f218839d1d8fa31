#pragma once

#include "cpu/team.h"
#include "predictor/calibration/calibration.h"
#include "runtime/base/buffer.h"
#include "runtime/model/model.h"

namespace hotrow {

// A packed matrix in a section of its own, with every fine row.
struct EncodedMatrix {
  Buffer<std::byte> section;
  PackedMatrix view;
  std::vector<float> row_energy;  // [rows] of the coefficient, summed over calibration by each use's cost; descending

  // The section, with the view's header written into it.
  Bytes bytes() const;
};

// The Euclidean norm of each output's weights. Throws an Error that names the tensor if one is not finite.
std::vector<float> output_norms(const DenseMatrix& weights, std::string_view name);

// `importance` is [outputs]: how much an error in each output costs, in any unit.
EncodedMatrix encode_matrix(cpu::Team& team, const SourceMatrix& source, std::span<const float> importance,
                            const InputStatistics& inputs);

// Writes the weights to `out` as plain rows of `type`.
void round_rows(cpu::Team& team, const DenseMatrix& weights, WeightType type, std::byte* out);

}  // namespace hotrow
