#pragma once

#include <vector>

#include "cpu/products/product.h"
#include "cpu/team.h"

namespace hotrow::cpu {

// Brings experts from disk, for a model that does not fit in memory. The page cache decides which ones stay. It also
// checks each expert of a pack that was opened without that, before its first use.
class ExpertPager {
 public:
  using Compute = FunctionRef<uint64_t(std::span<const Product>)>;

  // Both must outlive it.
  ExpertPager(Team& team, const Model& model);

  // Gives `compute` the experts of a routed product: first those in memory, while the others are on their way.
  // Returns the sum of its results.
  uint64_t multiply(const ProductSpec& product, std::span<const Product> experts, Compute compute);

 private:
  void request(const ProductSpec& product, std::span<const Product> experts);
  void await(std::span<const Product> experts) const;
  void check(std::span<const Product> experts) const;

  Team& team_;
  const Model& model_;
  std::vector<uint8_t> in_memory_;  // [the product's experts in use]
  std::vector<Product> ready_, missed_;
};

}  // namespace hotrow::cpu
