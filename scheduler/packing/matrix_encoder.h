#pragma once

#include "cpu/team.h"
#include "predictor/calibration/calibration.h"
#include "runtime/base/buffer.h"
#include "runtime/model/model.h"

namespace hotrow {

// All of a packed matrix that does not depend on the precision of its rows. Their scales are those for 4 bits.
struct MatrixSurvey {
  Buffer<std::byte> constants;    // the start of a section
  PackedMatrix view;              // whose codes are not there
  std::vector<float> row_energy;  // [rows] of the coefficient, summed over calibration by each use's cost; descending

  // The constants, with the view's header written into them.
  Bytes bytes() const;
};

// The Euclidean norm of each output's weights. Throws an Error that names the tensor if one is not finite.
std::vector<float> output_norms(cpu::Team& team, const DenseMatrix& weights, std::string_view name);

// `importance` is [outputs]: how much an error in each output costs, in any unit.
MatrixSurvey survey_matrix(cpu::Team& team, const SourceMatrix& source, std::span<const float> importance,
                           const InputStatistics& inputs);

// The section with this header. Rows that have their precision in `earlier` already, unless that is null, are copied.
Buffer<std::byte> encode_matrix(cpu::Team& team, const SourceMatrix& source, Bytes constants,
                                const PackedMatrix::Header& header, const PackedMatrix* earlier);

// Writes the weights to `out` as plain rows of `type`.
void round_rows(cpu::Team& team, const DenseMatrix& weights, WeightType type, std::byte* out);

}  // namespace hotrow
