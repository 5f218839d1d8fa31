#pragma once

#include <atomic>
#include <vector>

#include "cpu/products/product.h"
#include "cpu/team.h"
#include "runtime/base/buffer.h"

namespace hotrow::cpu {

// The packed product for one token or a few: each thread selects among its rows, and reads only those.
class GatheredProducts {
 public:
  GatheredProducts(Team& team, const ProductLimits& limits);

  // The products have one shape, and one use each. Returns the bytes read.
  uint64_t multiply(std::span<const Product> products, float lambda);
  // The same for up to max_shared_uses tokens, which read the union of their rows once. The bytes are counted for each.
  uint64_t multiply_shared(std::span<const Product> products, float lambda);

 private:
  // How a product is shared out. Strips of outputs need no adding up, but short runs of memory are slow to read.
  struct Division {
    size_t strips = 1;
    size_t row_parts = 1;

    // The first output of a product's task, and how many it has.
    std::pair<size_t, size_t> strip_of(size_t task, size_t length) const;
  };
  struct Selection {
    SharedRowList shared;
    size_t bits_read;  // for one output, counted for each use
  };
  struct Scratch {
    Rows coefficients;  // [uses, rows], at the stride of the selected ones
    Buffer<uint32_t> selected_rows;
    Rows selected_coefficients;  // [uses, selected rows]
    Buffer<float> rotated;
    Buffer<int32_t> totals;  // [length]
  };

  static Division divide(size_t tasks, const PackedMatrix& matrix);
  Selection select(const Product& product, float lambda, size_t part, size_t parts, Scratch& scratch) const;
  // `sums` is [uses, row_parts, length]. Returns the bytes read.
  uint64_t sum_part(const Product& product, float lambda, Division division, size_t task, RowsView sums,
                    Scratch& scratch) const;
  void add_parts(RowsView parts, size_t count, size_t length) const;
  RowsView sums_from(size_t row) const;

  Team& team_;
  size_t list_size_;
  std::vector<Scratch> scratch_;                 // [threads]
  Rows sums_;                                    // [uses of all products * row_parts, length]
  Buffer<float> zeros_;                          // [length]
  std::vector<std::atomic<size_t>> unfinished_;  // [products] tasks
  std::vector<size_t> first_uses_;               // [products + 1] among the uses of all products
};

}  // namespace hotrow::cpu
