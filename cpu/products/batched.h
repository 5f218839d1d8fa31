#pragma once

#include <vector>

#include "cpu/products/product.h"
#include "cpu/team.h"
#include "runtime/base/buffer.h"

namespace hotrow::cpu {

// The packed product for many tokens: each tile of weights is unpacked once, for an int8 GEMM over all of them.
// A token's coefficient is zero for each row that decoding would skip.
class BatchedProducts {
 public:
  BatchedProducts(Team& team, const ProductLimits& limits);

  // The products have one shape. `merge` reads both planes as one int8 weight: half the work and a little more
  // error, for a `lambda` of 0 only. Returns the bytes that the tokens use, counted for each.
  uint64_t multiply(std::span<const Product> products, float lambda, bool merge);

 private:
  // Up to block_rows consecutive rows, read from one plane or from both at once.
  struct Block {
    enum Planes : uint8_t { coarse, fine, merged };
    uint32_t first_row;
    uint32_t rows;
    Planes planes;
    codes::Code code;  // if merged, the fine plane's
  };
  struct Plan {
    std::span<const Block> blocks;
    CoefficientBlock* coefficients;  // [blocks, padded_uses]
    size_t padded_uses;
  };
  struct Scratch {
    Buffer<float> row;  // one token's coefficients, or its rotated outputs
    Buffer<WeightTile> tile;
    Buffer<float> sums;                     // [tokens, codes::tile]
    Buffer<CoefficientBlock> coefficients;  // of a whole product
  };
  // A few uses of one product.
  struct UseRun {
    uint32_t product;
    uint32_t first_use;
  };

  void plan(std::span<const Product> products, bool merge);
  void add_blocks(const codes::Runs& runs, size_t first_row, size_t end_row, Block::Planes planes);
  void for_each_use(std::span<const Product> products, FunctionRef<void(size_t product, size_t use, Scratch&)> action);
  uint64_t quantize(const Product& product, const Plan& plan, size_t use, float lambda, Scratch& scratch) const;
  void multiply_strip(const Product& product, const Plan& plan, size_t first_output, Scratch& scratch) const;
  bool share_out_whole(std::span<const Product> products);
  uint64_t multiply_whole(const Product& product, Plan plan, float lambda, Scratch& scratch) const;

  Team& team_;
  std::vector<Scratch> scratch_;  // [threads]
  std::vector<Block> blocks_;
  std::vector<Plan> plans_;
  std::vector<UseRun> runs_;
  std::vector<uint32_t> order_;  // of products
  Buffer<CoefficientBlock> coefficients_;
};

}  // namespace hotrow::cpu
