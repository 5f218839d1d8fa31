#pragma once

#include <atomic>
#include <vector>

#include "cpu/products/product.h"
#include "cpu/team.h"
#include "runtime/base/buffer.h"

namespace hotrow::cpu {

// The packed product for one token: each thread selects among its rows, and reads only those.
class GatheredProducts {
 public:
  GatheredProducts(Team& team, const ProductLimits& limits);

  // The products have one shape, and one use each. Returns the bytes read.
  uint64_t multiply(std::span<const Product> products, float lambda);

 private:
  // How a product is shared out. Strips of outputs need no adding up, but short runs of memory are slow to read.
  struct Division {
    size_t strips = 1;
    size_t row_parts = 1;
  };
  struct Selection {
    RowList list;
    size_t rows_read;
  };
  struct Scratch {
    Buffer<float> coefficients;
    Buffer<uint32_t> selected_rows;
    Buffer<float> selected_coefficients;
    Buffer<float> rotated;
  };

  Division divide(size_t products, const PackedMatrix& matrix) const;
  Selection select(const Product& product, float lambda, size_t part, size_t parts, Scratch& scratch) const;

  Team& team_;
  std::vector<Scratch> scratch_;                 // [threads]
  Rows sums_;                                    // [products * row_parts, length]
  std::vector<std::atomic<size_t>> unfinished_;  // [products] tasks
};

}  // namespace hotrow::cpu
