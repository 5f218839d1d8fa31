#pragma once

#include <atomic>
#include <vector>

#include "cpu/division.h"
#include "cpu/products/product.h"
#include "cpu/team.h"
#include "runtime/base/buffer.h"

namespace hotrow::cpu {

// The sums that the tasks of gathered products make, each of its part of the rows, and the way from them to outputs.
// Parts are added in a fixed order, so that runs repeat exactly.
class PartialSums {
 public:
  PartialSums(Team& team, const ProductLimits& limits);

  // The products have one shape, and must last until finish().
  void start(std::span<const Product> products, const Division& division);

  // [uses of the product, row_parts, length]
  RowsView of(size_t product) const { return sums_from(first_uses_[product]); }

  // Each task calls these, before and after it sums its rows.
  void begin_task(size_t product, size_t task) const;
  void end_task(size_t product, size_t thread);

  // Does what the tasks have left. Returns the bytes that were read beside the codes.
  uint64_t finish();

 private:
  struct Use {
    const Product& product;
    const MatrixUse& use;
    RowsView parts;
  };

  RowsView sums_from(size_t use) const { return {sums_[use * division_.row_parts], RowsView(sums_).stride}; }
  Use use_at(size_t index) const;
  void add_parts(const Use& use, IndexRange outputs) const;
  void mix_blocks(const Use& use, IndexRange pairs, IndexRange columns, size_t thread) const;
  void rotate_and_finish(const Use& use, size_t thread) const;
  void add_in_slices();
  void rotate_in_slices();

  struct alignas(64) Countdown {
    std::atomic<size_t> left;
    bool arrive_last() { return left.fetch_sub(1, std::memory_order_acq_rel) == 1; }
  };

  Team& team_;
  Rows sums_;                          // [uses of all products * row_parts, length]
  Rows rotated_;                       // [threads, length]
  Buffer<float> zeros_;                // [length]
  std::vector<Countdown> unfinished_;  // [uses of all products]
  std::vector<size_t> first_uses_;     // [products + 1]

  std::span<const Product> products_;
  Division division_;
  size_t slices_ = 1;          // the tasks that add up one use's parts
  bool by_last_task_ = false;  // it finishes all its product's uses, which saves a job
};

}  // namespace hotrow::cpu
