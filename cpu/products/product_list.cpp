#include "cpu/products/product_list.h"

#include <algorithm>
#include <utility>

namespace hotrow::cpu {

ProductList::ProductList(const ProductLimits& limits)
    : counts_(limits.products), next_(limits.products), uses_(limits.tokens * limits.uses_per_token) {
  products_.reserve(limits.products);
}

std::span<const Product> ProductList::group(std::span<const Matrix> matrices, std::span<const RowSplit> splits,
                                            std::span<const ExpertChoice> choices, size_t uses,
                                            FunctionRef<MatrixUse(size_t)> use_at) {
  const auto expert_of = [&](size_t use) { return choices.empty() ? 0 : choices[use].expert; };
  for (size_t use = 0; use < uses; ++use) ++counts_[expert_of(use)];
  products_.clear();
  size_t placed = 0;
  for (size_t use = 0; use < uses; ++use) {
    const size_t expert = expert_of(use);
    if (const size_t count = std::exchange(counts_[expert], 0); count > 0) {
      const bool shared = !splits.empty();
      const Product product{&matrices[expert], std::span(uses_).subspan(placed, count),
                            shared ? splits[expert] : RowSplit(), shared};
      if (!shared || product.on_gpu.leaves_rows_of(*product.matrix)) products_.push_back(product);
      next_[expert] = std::exchange(placed, placed + count);
    }
    uses_[next_[expert]++] = use_at(use);
  }
  return products_;
}

}  // namespace hotrow::cpu
