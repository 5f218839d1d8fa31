#include "scheduler/packing/matrix_encoder.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/products/dense.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/weights/row_codec.h"

namespace hotrow {
namespace {

// A row with a weight this many times its RMS carries one of the model's huge activations, and is kept in 16 bits.
constexpr float exact_peak_ratio = 12;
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
std::vector<float> output_scales(const SourceMatrix& source, std::span<const float> importance) {
  std::vector<float> scales;
  for (const SourceMatrix::Part& part : source.parts) {
    for (const float norm : output_norms(part.weights, part.name)) {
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
};

RowOrder order_rows(const SourceMatrix& source, std::span<const float> scales, const InputStatistics& statistics) {
  const size_t inputs = statistics.energy.size();
  std::vector<float> energy(inputs), peak(inputs), weights(inputs);  // of squared, scaled weights
  for_each_output(source, 0, weights, [&](size_t output, std::span<const float> row) {
    const float inverse = 1 / scales[output];
#pragma omp simd
    for (size_t i = 0; i < inputs; ++i) {
      const float square = row[i] * inverse * row[i] * inverse, largest = peak[i];
      energy[i] += square;
      peak[i] = square > largest ? square : largest;
    }
  });
  const auto peak_ratio = [&](size_t i) { return energy[i] > 0 ? std::sqrt(peak[i] * scales.size() / energy[i]) : 0; };

  RowOrder order{std::vector<uint16_t>(inputs)};
  std::iota(order.inputs.begin(), order.inputs.end(), 0);
  std::stable_sort(order.inputs.begin(), order.inputs.end(),
                   [&](size_t a, size_t b) { return peak_ratio(a) < peak_ratio(b); });
  const size_t most = std::min(inputs - 1, std::max<size_t>(1, inputs / rows_per_exact_row));
  order.exact_rows = static_cast<size_t>(std::count_if(order.inputs.rbegin(), order.inputs.rbegin() + most,
                                                       [&](size_t i) { return peak_ratio(i) >= exact_peak_ratio; }));
  std::stable_sort(order.inputs.begin(), order.inputs.end() - order.exact_rows, [&](size_t a, size_t b) {
    return energy[a] * statistics.energy[a] > energy[b] * statistics.energy[b];
  });
  return order;
}

void encode_rows(cpu::Team& team, const SourceMatrix& source, std::span<const float> scales, const RowOrder& order,
                 const PackedMatrix& matrix) {
  const size_t inputs = order.inputs.size(), length = matrix.length(), rows = matrix.rows();
  std::vector<size_t> row_of(inputs);
  for (size_t row = 0; row < inputs; ++row) row_of[order.inputs[row]] = row;
  const Rows columns(team.threads() * (task_inputs + 1), length);

  team.run(divide_up(inputs, task_inputs), [&](size_t task, size_t thread) {
    const size_t first = task * task_inputs, count = std::min(task_inputs, inputs - first);
    const size_t mine = thread * (task_inputs + 1);
    std::array<float, task_inputs> weights{};
    for_each_output(source, first, std::span(weights).first(count), [&](size_t output, std::span<const float> row) {
      for (size_t i = 0; i < count; ++i) columns[mine + i][output] = row[i];
    });
    for (size_t i = 0; i < count; ++i) {
      const size_t row = row_of[first + i];
      float *column = columns[mine + i], *rotated = columns[mine + task_inputs];
      if (row >= rows) {
        std::transform(column, column + scales.size(), &writable(matrix.exact)[(row - rows) * length], to_bfloat);
        continue;
      }
#pragma omp simd
      for (size_t n = 0; n < scales.size(); ++n) column[n] /= scales[n];
      std::fill(column + scales.size(), column + length, 0.F);
      team.kernels().rotate(matrix.rotation, column, rotated);
      uint8_t* coarse = &writable(matrix.codes)[row * matrix.row_bytes()];
      writable(matrix.row_scale)[row] =
          encode_row({rotated, length}, RowLayout::tiled, coarse, coarse + rows * matrix.row_bytes());
    }
  });
}

}  // namespace

Bytes EncodedMatrix::bytes() const {
  std::memcpy(section.data(), &view.header, sizeof view.header);
  return section.span();
}

std::vector<float> output_norms(const DenseMatrix& weights, std::string_view name) {
  std::vector<float> norms(weights.outputs), row(weights.inputs);
  for (size_t n = 0; n < weights.outputs; ++n) {
    read_weights(weights, n, 0, row.size(), row.data());
    float energy = 0;
#pragma omp simd reduction(+ : energy)
    for (size_t i = 0; i < weights.inputs; ++i) energy += row[i] * row[i];
    if (!std::isfinite(energy)) {
      throw Error(fmt::format("tensor {} holds NaN or infinite weights", name), "download or copy the model again");
    }
    norms[n] = std::sqrt(energy);
  }
  return norms;
}

EncodedMatrix encode_matrix(cpu::Team& team, const SourceMatrix& source, std::span<const float> importance,
                            const InputStatistics& inputs) {
  const std::vector<float> scales = output_scales(source, importance);
  const RowOrder order = order_rows(source, scales, inputs);
  const size_t rows = order.inputs.size() - order.exact_rows;
  const PackedMatrix::Header header{static_cast<uint32_t>(order.inputs.size()), static_cast<uint32_t>(scales.size()),
                                    static_cast<uint32_t>(order.exact_rows), static_cast<uint32_t>(rows)};
  EncodedMatrix encoded{Buffer<std::byte>(section_size(header))};
  const PackedMatrix& matrix = encoded.view = lay_out(header, encoded.section.data());
  encode_rows(team, source, scales, order, matrix);
  std::copy_n(order.inputs.begin(), rows, writable(matrix.row_input).begin());
  std::copy_n(order.inputs.begin() + rows, order.exact_rows, writable(matrix.exact_input).begin());
  std::transform(scales.begin(), scales.end(), writable(matrix.output_scale).begin(), to_bfloat);

  std::vector<float> coded_means(order.inputs.size());  // exact rows take their input whole
  for (size_t row = 0; row < rows; ++row) {
    const size_t input = order.inputs[row];
    writable(matrix.row_mean)[row] = to_bfloat(coded_means[input] = inputs.mean[input]);
    const float scale = to_float(matrix.row_scale[row]), energy = inputs.energy[input] * scale * scale;
    // The scale was rounded after the sort, which must not disturb the order.
    encoded.row_energy.push_back(row > 0 ? std::min(energy, encoded.row_energy.back()) : energy);
  }
  const MatrixUse offsets{coded_means.data(), writable(matrix.output_offset).data()};
  cpu::multiply_source(team, source, {&offsets, 1});
  return encoded;
}

void round_rows(cpu::Team& team, const DenseMatrix& weights, WeightType type, std::byte* out) {
  const Rows floats(team.threads(), weights.inputs);
  team.run(weights.outputs, [&](size_t row, size_t thread) {
    read_weights(weights, row, 0, weights.inputs, floats[thread]);
    from_floats(type, {floats[thread], weights.inputs}, out + row * bytes_for(type, weights.inputs));
  });
}

}  // namespace hotrow
