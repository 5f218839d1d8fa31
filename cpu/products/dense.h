#pragma once

#include "cpu/products/product.h"
#include "cpu/team.h"
#include "runtime/base/buffer.h"

// Products with source weights of any type and layout, all in float: the reference.
namespace hotrow::cpu {

// On this thread. uses[u].output[first_output + n] = row n . uses[u].input
void multiply_in_float(const Kernels& kernels, const DenseMatrix& weights, std::span<const MatrixUse> uses,
                       size_t first_output);

// Both return the bytes read, counted for each use.
uint64_t multiply_dense(Team& team, const DenseMatrix& weights, std::span<const MatrixUse> uses,
                        size_t first_output = 0);
uint64_t multiply_source(Team& team, const SourceMatrix& matrix, std::span<const MatrixUse> uses);

// The transposed product: adds `count` rows of [outputs], times the weights, to as many rows of [inputs].
void add_transposed_product(Team& team, const DenseMatrix& weights, RowsView rows, size_t count, RowsView sums);

}  // namespace hotrow::cpu
