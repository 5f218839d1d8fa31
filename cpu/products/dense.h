#pragma once

#include "cpu/products/product.h"
#include "cpu/team.h"

// Products with source weights, in float. Both return the bytes read, counted for each use.
namespace hotrow::cpu {

uint64_t multiply_dense(Team& team, const DenseMatrix& weights, std::span<const MatrixUse> uses,
                        size_t first_output = 0);
uint64_t multiply_source(Team& team, const SourceMatrix& matrix, std::span<const MatrixUse> uses);

}  // namespace hotrow::cpu
