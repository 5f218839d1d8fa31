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

inline Finish finish_of(const PackedMatrix& matrix, const float* rotated) {
  return {rotated,
          matrix.output_scale.data(),
          matrix.output_offset.data(),
          matrix.exact.data(),
          matrix.exact_input.data(),
          matrix.exact_input.size(),
          matrix.length()};
}

// Turns the sums of rows into the use's output, which may be the same array. `sums` and `scratch` are overwritten.
// If `begun`, the output holds the offsets and exact rows already. Returns the bytes read.
inline size_t finish_product(const Kernels& kernels, const Product& product, const MatrixUse& use, float* sums,
                             float* scratch, bool begun = false) {
  const PackedMatrix& matrix = product.packed();
  kernels.rotate(matrix.rotation, sums, scratch);
  if (product.gpu_finishes) {
    std::copy_n(scratch, matrix.length(), use.output);
    return 0;
  }
  Finish finish = finish_of(matrix, scratch);
  if (begun) {
    finish.offset = use.output;
    finish.exact_rows = 0;
  }
  kernels.finish(finish, use.input, use.output);
  return matrix.fixed_bytes();
}

}  // namespace hotrow::cpu
