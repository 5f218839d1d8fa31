#pragma once

#include <algorithm>
#include <span>

#include "cpu/kernels/kernels.h"
#include "predictor/placement/placement.h"

namespace hotrow::cpu {

// A matrix, and the tokens of a batch that use it. Outputs have room for whole padded rows.
struct Product {
  const Matrix* matrix = nullptr;
  std::span<const MatrixUse> uses;
  RowSplit on_gpu;
  bool gpu_finishes = false;  // then the output is only the sum of the CPU's rows, rotated back
  // Where a multiplication is done in several calls: the products in all. Their number sets how sums round.
  size_t together = 0;

  const PackedMatrix& packed() const { return std::get<PackedMatrix>(*matrix); }
};

// The largest work that one multiplication can be, for sizing scratch space at load.
struct ProductLimits {
  size_t inputs = 0;
  size_t length = 0;
  size_t products = 0;
  size_t tokens = 0;
  size_t uses_per_token = 0;
  size_t parts = 0;  // of a source matrix. A mixer's can have one for each head

  // The most tokens of a gathered product.
  size_t gathered_tokens() const { return std::min(tokens, max_shared_uses); }
};

inline RowInputs row_inputs(const PackedMatrix& matrix, size_t first, size_t count) {
  return {matrix.row_input.data() + first, matrix.row_mean.data() + first, matrix.row_scale.data() + first, count};
}

inline StoredRows stored_rows(const DenseMatrix& matrix) {
  return {matrix.data, matrix.type, matrix.inputs, matrix.row_bytes(), matrix.outputs, nullptr};
}
inline StoredRows stored_rows(const DenseMatrix& matrix, std::span<const uint32_t> list) {
  return {matrix.data, matrix.type, matrix.inputs, matrix.row_bytes(), list.size(), list.data()};
}

// For some of the outputs. `rotated` is [length].
inline Finish finish_of(const PackedMatrix& matrix, const float* rotated, IndexRange outputs) {
  const size_t first = outputs.first;
  return {.rotated = rotated + first,
          .scale = matrix.output_scale.data() + first,
          .offset = matrix.output_offset.data() + first,
          .exact = matrix.exact.data() + first,
          .exact_input = matrix.exact_input.data(),
          .exact_rows = matrix.exact_input.size(),
          .exact_stride = matrix.length(),
          .length = outputs.end - first};
}

inline void prefetch_floats(const float* first, size_t count) {
  for (size_t i = 0; i < count; i += line_floats) __builtin_prefetch(first + i);
}

}  // namespace hotrow::cpu
