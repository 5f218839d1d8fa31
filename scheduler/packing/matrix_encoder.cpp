#include "scheduler/packing/matrix_encoder.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/products/dense.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "scheduler/packing/row_encoder.h"

namespace hotrow {
namespace {

// A row that carries one of the model's huge activations is kept in 16 bits. It has a weight of many times its RMS, and
// many times the median energy; or, since calibration may not have raised it, much of its norm in that one weight.
constexpr float exact_peak_ratio = 12, exact_energy_ratio = 16, exact_peak_share = 0.4F;
constexpr size_t rows_per_exact_row = 200;  // at most
constexpr size_t task_inputs = 32;          // one cache line of 16-bit weights

// Calls visit(output, weights) with each output's weights for `count` inputs from `first`.
template <class Visit>
void for_each_output(const SourceMatrix& source, size_t first, std::span<float> weights, Visit visit) {
  size_t output = 0;
  for (const SourceMatrix::Part& part : source.parts) {
    for (size_t n = 0; n < part.weights.outputs; ++n) {
      read_weights(part.weights, n, first, weights.size(), weights.data());
      visit(output++, weights);
    }
  }
}

// Rotation spreads a row's rounding error evenly over its outputs, each divided by its scale. The cost of that error
// is least when the squared scale is the output's norm over the root of its importance.
std::vector<float> output_scales(cpu::Team& team, const SourceMatrix& source, std::span<const float> importance) {
  std::vector<float> scales;
  for (const SourceMatrix::Part& part : source.parts) {
    for (const float norm : output_norms(team, part.weights, part.name)) {
      const size_t n = scales.size();
      const float scale = std::sqrt(std::max(norm, 1e-9F) / std::sqrt(importance[n]));
      scales.push_back(to_float(to_bfloat(scale * rotation_sign(n))));
    }
  }
  return scales;
}

struct RowOrder {
  std::vector<uint16_t> inputs;  // the coded rows by falling energy, then the exact ones
  size_t exact_rows = 0;
  std::vector<float> energy;  // [inputs] of the scaled weights
};

RowOrder order_rows(cpu::Team& team, const SourceMatrix& source, std::span<const float> scales,
                    const InputStatistics& statistics) {
  const size_t inputs = statistics.energy.size();
  const size_t strip = round_up(divide_up(inputs, team.threads()), task_inputs);
  std::vector<float> energy(inputs), peak(inputs);  // of squared, scaled weights
  team.run(divide_up(inputs, strip), [&](size_t task, size_t /*thread*/) {
    const size_t first = task * strip, count = std::min(strip, inputs - first);
    std::vector<float> weights(count), sums(count), peaks(count);
    for_each_output(source, first, weights, [&](size_t output, std::span<const float> row) {
      const float inverse = 1 / scales[output];
#pragma omp simd
      for (size_t i = 0; i < count; ++i) {
        const float square = row[i] * inverse * row[i] * inverse, largest = peaks[i];
        sums[i] += square;
        peaks[i] = square > largest ? square : largest;
      }
    });
    std::ranges::copy(sums, &energy[first]);
    std::ranges::copy(peaks, &peak[first]);
  });
  const auto peak_ratio = [&](size_t i) { return energy[i] > 0 ? std::sqrt(peak[i] * scales.size() / energy[i]) : 0; };

  std::vector<float> cost(inputs);
  std::ranges::transform(energy, statistics.energy, cost.begin(), std::multiplies());
  const float usual_cost = median(cost);
  const auto is_ordinary = [&](size_t i) {
    return peak_ratio(i) < exact_peak_ratio ||
           (cost[i] < exact_energy_ratio * usual_cost && peak[i] < exact_peak_share * energy[i]);
  };

  RowOrder order{std::vector<uint16_t>(inputs)};
  std::iota(order.inputs.begin(), order.inputs.end(), 0);
  const auto outliers = std::stable_partition(order.inputs.begin(), order.inputs.end(), is_ordinary);
  std::stable_sort(outliers, order.inputs.end(), [&](size_t a, size_t b) { return peak_ratio(a) < peak_ratio(b); });
  order.exact_rows = std::min({static_cast<size_t>(order.inputs.end() - outliers), inputs - 1,
                               std::max<size_t>(1, inputs / rows_per_exact_row)});
  std::stable_sort(order.inputs.begin(), order.inputs.end() - order.exact_rows,
                   [&](size_t a, size_t b) { return cost[a] > cost[b]; });
  order.energy = std::move(energy);
  return order;
}

void keep_exact_rows(const SourceMatrix& source, const PackedMatrix& matrix) {
  std::array<float, task_inputs> weights{};
  for (size_t row = 0; row < matrix.exact_input.size(); ++row) {
    const size_t input = matrix.exact_input[row], first = input / task_inputs * task_inputs;
    const std::span near = std::span(weights).first(std::min<size_t>(task_inputs, matrix.header.inputs - first));
    for_each_output(source, first, near, [&](size_t output, std::span<const float> values) {
      writable(matrix.exact)[row * matrix.length() + output] = to_bfloat(values[input - first]);
    });
  }
}

// Null if the row has no such plane.
uint8_t* codes_of_row(const PackedMatrix& matrix, codes::Plane plane, size_t row) {
  return row < matrix.runs().rows(plane) ? writable(matrix.plane_rows(plane, row, row + 1)).data() : nullptr;
}

void copy_row(const PackedMatrix& from, size_t row, const PackedMatrix& to) {
  writable(to.row_scale)[row] = from.row_scale[row];
  for (const codes::Plane plane : {codes::coarse, codes::fine}) {
    if (uint8_t* out = codes_of_row(to, plane, row)) std::ranges::copy(from.plane_rows(plane, row, row + 1), out);
  }
}

// `row_of` is [inputs], and negative for those that need no coding.
void encode_rows(cpu::Team& team, const SourceMatrix& source, std::span<const int> row_of, const PackedMatrix& matrix) {
  const size_t inputs = matrix.header.inputs, outputs = matrix.header.outputs, length = matrix.length();
  std::vector<float> inverse_scales(outputs);
  for (size_t n = 0; n < outputs; ++n) inverse_scales[n] = 1 / to_float(matrix.output_scale[n]);
  const Rows columns(team.threads() * (task_inputs + 1), length);
  std::vector<RowEncoder> encoders(team.threads(), {team.kernels(), RowLayout::tiled, length});

  team.run(divide_up(inputs, task_inputs), [&](size_t task, size_t thread) {
    const size_t first = task * task_inputs, count = std::min(task_inputs, inputs - first);
    std::vector<std::pair<size_t, float*>> wanted;  // counted from `first`, and where each goes
    for (size_t i = 0; i < count; ++i) {
      if (row_of[first + i] >= 0) wanted.emplace_back(i, columns[thread * (task_inputs + 1) + i]);
    }
    if (wanted.empty()) return;
    std::array<float, task_inputs> weights{};
    for_each_output(source, first, std::span(weights).first(count), [&](size_t output, std::span<const float> row) {
      const float inverse = inverse_scales[output];
      for (const auto& [i, column] : wanted) column[output] = row[i] * inverse;
    });
    float* rotated = columns[thread * (task_inputs + 1) + task_inputs];
    for (const auto& [i, column] : wanted) {
      const auto row = static_cast<uint32_t>(row_of[first + i]);
      std::fill(column + outputs, column + length, 0.F);
      team.kernels().rotate(matrix.rotation, column, rotated);
      writable(matrix.row_scale)[row] =
          encoders[thread].encode(rotated, matrix.header.precision_at(row), codes_of_row(matrix, codes::coarse, row),
                                  codes_of_row(matrix, codes::fine, row));
    }
  });
}

}  // namespace

Bytes MatrixSurvey::bytes() const {
  std::memcpy(constants.data(), &view.header, sizeof view.header);
  return constants.span();
}

std::vector<float> output_norms(cpu::Team& team, const DenseMatrix& weights, std::string_view name) {
  constexpr size_t task_outputs = 64;
  std::vector<float> norms(weights.outputs);
  const Rows rows(team.threads(), weights.inputs);
  team.run(divide_up(weights.outputs, task_outputs), [&](size_t task, size_t thread) {
    float* row = rows[thread];
    for (size_t n = task * task_outputs; n < std::min(weights.outputs, (task + 1) * task_outputs); ++n) {
      read_weights(weights, n, 0, weights.inputs, row);
      float energy = 0;
#pragma omp simd reduction(+ : energy)
      for (size_t i = 0; i < weights.inputs; ++i) energy += row[i] * row[i];
      norms[n] = std::sqrt(energy);
    }
  });
  if (std::ranges::all_of(norms, [](float norm) { return std::isfinite(norm); })) return norms;
  throw Error(fmt::format("tensor {} holds NaN or infinite weights", name), "download or copy the model again");
}

MatrixSurvey survey_matrix(cpu::Team& team, const SourceMatrix& source, std::span<const float> importance,
                           const InputStatistics& inputs) {
  const std::vector<float> scales = output_scales(team, source, importance);
  const RowOrder order = order_rows(team, source, scales, inputs);
  const size_t rows = order.inputs.size() - order.exact_rows;
  const PackedMatrix::Header header{static_cast<uint32_t>(order.inputs.size()), static_cast<uint32_t>(scales.size()),
                                    static_cast<uint32_t>(order.exact_rows)};
  MatrixSurvey survey{Buffer<std::byte>(constants_size(header))};
  const PackedMatrix& matrix = survey.view = lay_out(header, survey.constants.data());
  std::copy_n(order.inputs.begin(), rows, writable(matrix.row_input).begin());
  std::copy_n(order.inputs.begin() + rows, order.exact_rows, writable(matrix.exact_input).begin());
  std::transform(scales.begin(), scales.end(), writable(matrix.output_scale).begin(), to_bfloat);
  keep_exact_rows(source, matrix);

  std::vector<float> coded_means(order.inputs.size());  // exact rows take their input whole
  for (size_t row = 0; row < rows; ++row) {
    const size_t input = order.inputs[row];
    coded_means[input] = inputs.mean[input];
    writable(matrix.row_mean)[row] = to_bfloat(inputs.mean[input]);
    writable(matrix.row_scale)[row] = row_scale_for(std::sqrt(order.energy[input] / matrix.length()), codes::coarse4);
    const float scale = to_float(matrix.row_scale[row]), energy = inputs.energy[input] * scale * scale;
    // The scale was rounded after the sort, which must not disturb the order.
    survey.row_energy.push_back(row > 0 ? std::min(energy, survey.row_energy.back()) : energy);
  }
  const MatrixUse offsets{coded_means.data(), writable(matrix.output_offset).data()};
  cpu::multiply_source(team, source, {&offsets, 1});
  return survey;
}

Buffer<std::byte> encode_matrix(cpu::Team& team, const SourceMatrix& source, Bytes constants,
                                const PackedMatrix::Header& header, const PackedMatrix* earlier) {
  Buffer<std::byte> section(section_size(header));
  std::ranges::copy(constants, section.data());
  std::memcpy(section.data(), &header, sizeof header);
  const PackedMatrix matrix = lay_out(header, section.data());
  std::vector<int> row_of(header.inputs, -1);
  for (uint32_t row = 0; row < matrix.rows(); ++row) {
    if (earlier != nullptr && earlier->header.precision_at(row) == header.precision_at(row)) {
      copy_row(*earlier, row, matrix);
    } else {
      row_of[matrix.row_input[row]] = static_cast<int>(row);
    }
  }
  encode_rows(team, source, row_of, matrix);
  return section;
}

void round_rows(cpu::Team& team, const DenseMatrix& weights, WeightType type, std::byte* out) {
  const Rows floats(team.threads(), weights.inputs);
  team.run(weights.outputs, [&](size_t row, size_t thread) {
    read_weights(weights, row, 0, weights.inputs, floats[thread]);
    from_floats(type, {floats[thread], weights.inputs}, out + row * bytes_for(type, weights.inputs));
  });
}

}  // namespace hotrow
