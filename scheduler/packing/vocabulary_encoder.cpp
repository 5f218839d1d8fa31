#include "scheduler/packing/vocabulary_encoder.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/products/dense.h"
#include "runtime/base/units.h"
#include "scheduler/packing/matrix_encoder.h"
#include "scheduler/packing/row_encoder.h"

namespace hotrow {
namespace {

// Each value over their mean, kept away from zero so that a dead column cannot get an extreme scale.
std::vector<double> relative(std::vector<double> values) {
  const double mean = std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
  for (double& value : values) value = mean > 0 ? std::max(value / mean, 0.01) : 1;
  return values;
}

// A logit's rounding error goes with |weights * scale| * |input / scale|, which is least when the two match.
void balance_columns(const DenseMatrix& weights, const InputStatistics* inputs, const PackedVocabulary& table) {
  const size_t width = weights.inputs;
  std::vector<double> means(width), variances(width), input_energy(width, 1);
  std::vector<float> row(width);
  for (size_t token = 0; token < weights.outputs; ++token) {
    read_weights(weights, token, 0, width, row.data());
#pragma omp simd
    for (size_t i = 0; i < width; ++i) {
      means[i] += row[i];
      variances[i] += row[i] * row[i];
    }
  }
  for (size_t i = 0; i < width; ++i) {
    means[i] /= static_cast<double>(weights.outputs);
    variances[i] = variances[i] / static_cast<double>(weights.outputs) - means[i] * means[i];
  }
  std::copy(means.begin(), means.end(), writable(table.mean_row).begin());
  if (inputs != nullptr) {
    std::copy(inputs->mean.begin(), inputs->mean.end(), writable(table.input_mean).begin());
    input_energy = relative({inputs->energy.begin(), inputs->energy.end()});
  }
  variances = relative(variances);
  for (size_t i = 0; i < width; ++i) {
    writable(table.column_scale)[i] =
        rotation_sign(i) * static_cast<float>(std::pow(input_energy[i] / variances[i], 0.25));
  }
}

// Calls visit(token, row, thread) with each row as it is before its rotation. `visit` may overwrite it.
void for_each_balanced_row(cpu::Team& team, const DenseMatrix& weights, const PackedVocabulary& table,
                           FunctionRef<void(size_t token, float* row, size_t thread)> visit) {
  constexpr size_t task_tokens = 256;
  const Rows rows(team.threads(), table.length());
  team.run(divide_up(weights.outputs, task_tokens), [&](size_t task, size_t thread) {
    float* row = rows[thread];
    for (size_t token = task * task_tokens; token < std::min(weights.outputs, (task + 1) * task_tokens); ++token) {
      read_weights(weights, token, 0, weights.inputs, row);
      std::fill(row + weights.inputs, row + table.length(), 0.F);
#pragma omp simd
      for (size_t i = 0; i < weights.inputs; ++i) row[i] = (row[i] - table.mean_row[i]) * table.column_scale[i];
      visit(token, row, thread);
    }
  });
}

}  // namespace

Buffer<std::byte> survey_vocabulary(cpu::Team& team, const DenseMatrix& weights, std::string_view name,
                                    const InputStatistics* inputs) {
  output_norms(team, weights, name);  // refuses weights that are not finite
  const PackedVocabulary::Header header{static_cast<uint32_t>(weights.outputs), static_cast<uint32_t>(weights.inputs)};
  Buffer<std::byte> constants(constants_size(header));
  std::memcpy(constants.data(), &header, sizeof header);
  const PackedVocabulary table = lay_out(header, constants.data());
  balance_columns(weights, inputs, table);
  const MatrixUse offsets{table.input_mean.data(), writable(table.row_offset).data()};
  cpu::multiply_dense(team, weights, {&offsets, 1});
  for_each_balanced_row(team, weights, table, [&](size_t token, const float* row, size_t /*thread*/) {
    const float energy = std::transform_reduce(row, row + table.length(), row, 0.F);
    writable(table.row_scale)[token] = row_scale_for(std::sqrt(energy / table.length()), codes::coarse4);
  });
  return constants;
}

Buffer<std::byte> encode_vocabulary(cpu::Team& team, const DenseMatrix& weights, Bytes constants, Precision precision) {
  PackedVocabulary::Header header = packed_view<PackedVocabulary>(constants).header;
  header.precision = precision;
  Buffer<std::byte> section(section_size(header));
  std::ranges::copy(constants, section.data());
  std::memcpy(section.data(), &header, sizeof header);
  const PackedVocabulary table = lay_out(header, section.data());
  const Rows rotated(team.threads(), table.length());
  std::vector<RowEncoder> encoders(team.threads(), {team.kernels(), RowLayout::halves, table.length()});
  for_each_balanced_row(team, weights, table, [&](size_t token, float* row, size_t thread) {
    const auto codes_in = [&](CodeRows plane) { return const_cast<uint8_t*>(plane.codes) + token * plane.row_bytes; };
    team.kernels().rotate(table.rotation, row, rotated[thread]);
    writable(table.row_scale)[token] =
        encoders[thread].encode(rotated[thread], precision, codes_in(table.plane(codes::coarse)),
                                table.has_fine_plane() ? codes_in(table.plane(codes::fine)) : nullptr);
  });
  return section;
}

}  // namespace hotrow
