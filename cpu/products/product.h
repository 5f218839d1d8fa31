#pragma once

#include <span>

#include "cpu/kernels/kernels.h"
#include "runtime/model/model.h"

namespace hotrow::cpu {

// A matrix, and the tokens of a batch that use it. Outputs have room for whole padded rows.
struct Product {
  const Matrix* matrix = nullptr;
  std::span<const MatrixUse> uses;

  const PackedMatrix& packed() const { return std::get<PackedMatrix>(*matrix); }
};

// The largest work that one multiplication can be, for sizing scratch space at load.
struct ProductLimits {
  size_t inputs = 0;
  size_t length = 0;
  size_t products = 0;
  size_t tokens = 0;
  size_t uses_per_token = 0;
};

inline RowInputs row_inputs(const PackedMatrix& matrix, size_t first, size_t count) {
  return {matrix.row_input.data() + first, matrix.row_mean.data() + first, matrix.row_scale.data() + first, count};
}

// Turns the sums of rows into the use's output, which may be the same array. `sums` and `scratch` are overwritten.
inline void finish_product(const Kernels& kernels, const PackedMatrix& matrix, const MatrixUse& use, float* sums,
                           float* scratch) {
  kernels.rotate(matrix.rotation, sums, scratch);
  kernels.finish({scratch, matrix.output_scale.data(), matrix.output_offset.data(), matrix.exact.data(),
                  matrix.exact_input.data(), matrix.exact_input.size(), matrix.length()},
                 use.input, use.output);
}

}  // namespace hotrow::cpu
