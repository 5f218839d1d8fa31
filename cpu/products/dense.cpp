#include "cpu/products/dense.h"

#include <algorithm>
#include <array>

#include "runtime/base/units.h"

namespace hotrow::cpu {

void multiply_in_float(const Kernels& kernels, const DenseMatrix& weights, std::span<const MatrixUse> uses,
                       size_t first_output) {
  if (is_float(weights.type) && weights.is_plain())
    return kernels.multiply_dense(weights, uses.data(), uses.size(), first_output);
  constexpr size_t together = 16;
  thread_local std::vector<float> floats;
  floats.resize(std::max(floats.size(), together * weights.inputs));
  for (size_t first = 0; first < weights.outputs; first += together) {
    const DenseMatrix rows{std::as_bytes(std::span(floats)).data(), WeightType::f32,
                           std::min(together, weights.outputs - first), weights.inputs};
    for (size_t n = 0; n < rows.outputs; ++n)
      read_weights(weights, first + n, 0, rows.inputs, &floats[n * rows.inputs]);
    kernels.multiply_dense(rows, uses.data(), uses.size(), first_output + first);
  }
}

uint64_t multiply_dense(Team& team, const DenseMatrix& weights, std::span<const MatrixUse> uses, size_t first_output) {
  // A task's weights stay in the L2 cache while its tokens pass. A small matrix still gives every thread a task.
  const size_t rows = std::min<size_t>(64, round_up(divide_up(weights.outputs, team.threads()), 4));
  team.run(divide_up(weights.outputs, rows), [&](size_t task, size_t /*thread*/) {
    const size_t first = task * rows;
    multiply_in_float(team.kernels(), output_range(weights, first, std::min(rows, weights.outputs - first)), uses,
                      first_output + first);
  });
  return bytes_in(weights) * uses.size();
}

uint64_t multiply_source(Team& team, const SourceMatrix& matrix, std::span<const MatrixUse> uses) {
  uint64_t bytes = 0;
  size_t first_output = 0;
  for (const SourceMatrix::Part& part : matrix.parts) {
    bytes += multiply_dense(team, part.weights, uses, first_output);
    for (const MatrixUse& use : uses) {
      team.kernels().add_scaled(use.output + first_output, part.bias.data(), 1, part.bias.size());
    }
    first_output += part.weights.outputs;
  }
  return bytes;
}

void add_transposed_product(Team& team, const DenseMatrix& weights, RowsView rows, size_t count, RowsView sums) {
  constexpr size_t depth = 96;  // outputs at a time: 64 inputs of each then fit the L1 cache
  constexpr size_t widest = 256, stride = widest + 16;
  const size_t strips = round_up(divide_up(weights.inputs, widest), team.threads());
  const size_t strip = round_up(divide_up(weights.inputs, strips), 64);
  team.run(divide_up(weights.inputs, strip), [&](size_t task, size_t /*thread*/) {
    alignas(64) std::array<float, depth * stride> block;
    const size_t first = task * strip, inputs = std::min(strip, weights.inputs - first);
    for (size_t output = 0; output < weights.outputs; output += depth) {
      const size_t outputs = std::min(depth, weights.outputs - output);
      for (size_t n = 0; n < outputs; ++n) read_weights(weights, output + n, first, inputs, &block[n * stride]);
      team.kernels().add_product({rows[0] + output, rows.stride, 1, block.data(), stride, sums[0] + first, sums.stride,
                                  count, inputs, outputs});
    }
  });
}

}  // namespace hotrow::cpu
