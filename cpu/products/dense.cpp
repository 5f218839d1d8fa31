#include "cpu/products/dense.h"

#include <algorithm>

#include "runtime/base/units.h"

namespace hotrow::cpu {

uint64_t multiply_dense(Team& team, const DenseMatrix& weights, std::span<const MatrixUse> uses, size_t first_output) {
  // A task's weights stay in the L2 cache while its tokens pass. A small matrix still gives every thread a task.
  const size_t rows = std::min<size_t>(64, round_up(divide_up(weights.outputs, team.threads()), 4));
  team.run(divide_up(weights.outputs, rows), [&](size_t task, size_t /*thread*/) {
    const size_t first = task * rows;
    team.kernels().multiply_dense(output_range(weights, first, std::min(rows, weights.outputs - first)), uses.data(),
                                  uses.size(), first_output + first);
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

}  // namespace hotrow::cpu
