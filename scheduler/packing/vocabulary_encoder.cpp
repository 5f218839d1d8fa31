#include "scheduler/packing/vocabulary_encoder.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/products/dense.h"
#include "runtime/base/units.h"
#include "runtime/weights/row_codec.h"
#include "scheduler/packing/matrix_encoder.h"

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

}  // namespace

Buffer<std::byte> encode_vocabulary(cpu::Team& team, const DenseMatrix& weights, std::string_view name,
                                    const InputStatistics* inputs) {
  output_norms(weights, name);  // refuses weights that are not finite
  const PackedVocabulary::Header header{static_cast<uint32_t>(weights.outputs), static_cast<uint32_t>(weights.inputs)};
  Buffer<std::byte> section(section_size(header));
  std::memcpy(section.data(), &header, sizeof header);
  const PackedVocabulary table = lay_out(header, section.data());
  balance_columns(weights, inputs, table);
  const MatrixUse offsets{table.input_mean.data(), writable(table.row_offset).data()};
  cpu::multiply_dense(team, weights, {&offsets, 1});

  constexpr size_t task_tokens = 256;
  const size_t length = table.length(), tokens = weights.outputs;
  const Rows scratch(2 * team.threads(), length);
  team.run(divide_up(tokens, task_tokens), [&](size_t task, size_t thread) {
    float *row = scratch[2 * thread], *rotated = scratch[2 * thread + 1];
    for (size_t token = task * task_tokens; token < std::min(tokens, (task + 1) * task_tokens); ++token) {
      read_weights(weights, token, 0, weights.inputs, row);
      std::fill(row + weights.inputs, row + length, 0.F);
      for (size_t i = 0; i < weights.inputs; ++i) row[i] = (row[i] - table.mean_row[i]) * table.column_scale[i];
      team.kernels().rotate(table.rotation, row, rotated);
      uint8_t* coarse = &writable(table.codes)[token * table.row_bytes()];
      writable(table.row_scale)[token] =
          encode_row({rotated, length}, RowLayout::halves, coarse, coarse + tokens * table.row_bytes());
    }
  });
  return section;
}

}  // namespace hotrow
