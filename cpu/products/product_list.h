#pragma once

#include <vector>

#include "cpu/products/product.h"
#include "predictor/selection/router.h"
#include "runtime/base/function_ref.h"

namespace hotrow::cpu {

// Groups a batch's uses by the matrix that they go to.
class ProductList {
 public:
  explicit ProductList(const ProductLimits& limits);

  // Use i goes to matrices[choices[i].expert]; with no choices, all go to the first. Products come in the order of
  // their first use: for one token, the heaviest expert first.
  // `splits` is empty unless the GPU leads; a matrix that it has whole gives no product.
  std::span<const Product> group(std::span<const Matrix> matrices, std::span<const RowSplit> splits,
                                 std::span<const ExpertChoice> choices, size_t uses,
                                 FunctionRef<MatrixUse(size_t)> use_at);

 private:
  std::vector<size_t> counts_;  // [experts]
  std::vector<size_t> next_;    // [experts] where the expert's next use goes
  std::vector<MatrixUse> uses_;
  std::vector<Product> products_;
};

}  // namespace hotrow::cpu
