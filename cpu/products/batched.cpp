#include "cpu/products/batched.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/units.h"

namespace hotrow::cpu {
namespace {

constexpr size_t run_uses = 8, least_products_per_thread = 4;

size_t most_blocks(const ProductLimits& limits) { return 2 * divide_up(limits.inputs, block_rows) + 20; }

// A tile takes a cache line from each row, which no hardware prefetcher follows. With 3 bits it may straddle two.
void prefetch_tile(CodeRows tiles, size_t row) {
  const uint8_t* start = tiles.codes + row * tiles.row_bytes;
  __builtin_prefetch(start, 0, 2);
  if (tiles.code == codes::coarse3) __builtin_prefetch(start + codes::tile * 3 / 8 - 1, 0, 2);
}

// Turns the sums of rows, which the use's output holds, into that output. Returns the bytes read.
size_t finish_use(const Kernels& kernels, const Product& product, const MatrixUse& use, float* scratch) {
  const PackedMatrix& matrix = product.packed();
  kernels.rotate(matrix.rotation, use.output, scratch);
  if (product.gpu_finishes) {
    std::copy_n(scratch, matrix.length(), use.output);
    return 0;
  }
  kernels.finish(finish_of(matrix, scratch, {0, matrix.length()}), use.input, use.output);
  return matrix.fixed_bytes();
}

}  // namespace

BatchedProducts::BatchedProducts(Team& team, const ProductLimits& limits)
    : team_(team),
      coefficients_(most_blocks(limits) * (limits.tokens * limits.uses_per_token + limits.products * token_step)) {
  for (size_t thread = 0; thread < team.threads(); ++thread) {
    scratch_.push_back({Buffer<float>(std::max(limits.inputs + list_slack, limits.length)), Buffer<WeightTile>(1),
                        Buffer<float>(round_up(limits.tokens, token_step) * codes::tile),
                        Buffer<CoefficientBlock>(
                            limits.products > 1 ? most_blocks(limits) * round_up(limits.tokens, token_step) : 0)});
  }
  // Plans point into blocks_, so it must never grow.
  blocks_.reserve(limits.products * most_blocks(limits));
  plans_.reserve(limits.products);
  order_.reserve(limits.products);
  runs_.reserve(limits.tokens * limits.uses_per_token / run_uses + limits.products);
}

void BatchedProducts::add_blocks(const codes::Runs& runs, size_t first_row, size_t end_row, Block::Planes planes) {
  const codes::Plane plane = planes == Block::coarse ? codes::coarse : codes::fine;
  for (size_t row = first_row; row < end_row; row += blocks_.back().rows) {
    const codes::Code code = runs.code_at(plane, row);
    const size_t rows = group_after(row, std::min<size_t>(end_row, runs.ends[code]) - row, block_rows);
    blocks_.push_back({static_cast<uint32_t>(row), static_cast<uint32_t>(rows), planes, code});
  }
}

void BatchedProducts::plan(std::span<const Product> products, bool merge) {
  blocks_.clear();
  plans_.clear();
  runs_.clear();
  CoefficientBlock* coefficients = coefficients_.data();
  for (uint32_t p = 0; p < products.size(); ++p) {
    const codes::Runs runs = products[p].packed().runs();
    const size_t rows = runs.rows(codes::coarse), fine_rows = runs.rows(codes::fine);
    const size_t first_block = blocks_.size(), uses = products[p].uses.size();
    const RowSplit first = products[p].on_gpu;
    const size_t first_merged = merge ? std::min<size_t>(std::max(first.coarse, first.fine), fine_rows) : fine_rows;
    add_blocks(runs, first.fine, first_merged, Block::fine);
    add_blocks(runs, first.coarse, merge ? first_merged : rows, Block::coarse);
    add_blocks(runs, first_merged, fine_rows, Block::merged);
    if (merge) add_blocks(runs, std::max<size_t>(first.coarse, fine_rows), rows, Block::coarse);
    plans_.push_back({std::span(blocks_).subspan(first_block), coefficients, round_up(uses, token_step)});
    coefficients += plans_.back().blocks.size() * plans_.back().padded_uses;
    for (uint32_t use = 0; use < uses; use += run_uses) runs_.push_back({p, use});
  }
}

void BatchedProducts::for_each_use(std::span<const Product> products,
                                   FunctionRef<void(size_t product, size_t use, Scratch&)> action) {
  team_.run(runs_.size(), [&](size_t task, size_t thread) {
    const UseRun run = runs_[task];
    const size_t end = std::min(run.first_use + run_uses, products[run.product].uses.size());
    for (size_t use = run.first_use; use < end; ++use) action(run.product, use, scratch_[thread]);
  });
}

uint64_t BatchedProducts::quantize(const Product& product, const Plan& plan, size_t use, float lambda,
                                   Scratch& scratch) const {
  const PackedMatrix& matrix = product.packed();
  const Thresholds thresholds = thresholds_for(matrix.header, lambda, product.uses[use]);
  team_.kernels().coefficients(product.uses[use].input, row_inputs(matrix, 0, matrix.rows()), scratch.row.data());
  size_t bits_read = 0;
  CoefficientBlock* out = plan.coefficients + use;
  for (const Block& block : plan.blocks) {
    const bool merged = block.planes == Block::merged;
    const codes::Code code = merged ? codes::coarse4 : block.code;
    const RowFilter filter{thresholds.of[code], codes::gain_of(code)};
    const size_t passed =
        team_.kernels().quantize_block(&scratch.row[block.first_row], block.rows, filter, merged, *out);
    bits_read += passed * (codes::bits_of(code) + (merged ? codes::bits_of(block.code) : 0));
    out += plan.padded_uses;
  }
  return bits_read * matrix.length() / 8;
}

void BatchedProducts::multiply_strip(const Product& product, const Plan& plan, size_t first_output,
                                     Scratch& scratch) const {
  const PackedMatrix& matrix = product.packed();
  const size_t outputs = std::min(codes::tile, matrix.length() - first_output);
  const auto planes_of = [&](const Block& block) {
    const auto of = [&](codes::Plane plane) { return matrix.rows_from(plane, block.first_row, first_output); };
    return std::pair(of(block.planes == Block::fine ? codes::fine : codes::coarse),
                     block.planes == Block::merged ? of(codes::fine) : CodeRows{});
  };
  if (plan.blocks.empty()) {
    for (const MatrixUse& use : product.uses) std::fill_n(use.output + first_output, outputs, 0.F);
    return;
  }
  float* sums = scratch.sums.data();
  std::fill_n(sums, plan.padded_uses * codes::tile, 0.F);
  const size_t prefetches_per_step = divide_up(block_rows, plan.padded_uses / token_step);

  for (size_t b = 0; b < plan.blocks.size(); ++b) {
    const Block& block = plan.blocks[b];
    const Block& next = plan.blocks[std::min(b + 1, plan.blocks.size() - 1)];
    const TileShape shape{block.rows, outputs};
    const auto [plane, fine] = planes_of(block);
    team_.kernels().unpack_tile(plane, block.planes == Block::merged ? &fine : nullptr, shape, scratch.tile[0]);
    const auto [next_plane, next_fine] = planes_of(next);
    for (size_t use = 0, row = 0; use < plan.padded_uses; use += token_step) {
      for (const size_t end = std::min<size_t>(row + prefetches_per_step, next.rows); row < end; ++row) {
        prefetch_tile(next_plane, row);
        if (next.planes == Block::merged) prefetch_tile(next_fine, row);
      }
      // The last block delivers the sums while they are in the first cache, to lines that arrive meanwhile.
      const size_t finished = &block == &next ? std::min(use + token_step, product.uses.size()) : 0;
      for (size_t u = use; u < finished; ++u) prefetch_floats(product.uses[u].output + first_output, outputs);
      team_.kernels().multiply_tile(scratch.tile[0], shape, plan.coefficients + b * plan.padded_uses + use,
                                    sums + use * codes::tile);
      for (size_t u = use; u < finished; ++u)
        std::copy_n(sums + u * codes::tile, outputs, product.uses[u].output + first_output);
    }
  }
}

// Whether whole products, the busiest first, keep the threads about equally busy. It leaves that order.
bool BatchedProducts::share_out_whole(std::span<const Product> products) {
  if (products.size() < least_products_per_thread * team_.threads()) return false;
  order_.resize(products.size());
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, std::greater(), [&](uint32_t p) { return products[p].uses.size(); });
  size_t uses = 0;
  for (const Product& product : products) uses += product.uses.size();
  return products[order_.front()].uses.size() * team_.threads() <= uses;
}

uint64_t BatchedProducts::multiply_whole(const Product& product, Plan plan, float lambda, Scratch& scratch) const {
  plan.coefficients = scratch.coefficients.data();
  uint64_t bytes = 0;
  for (size_t use = 0; use < product.uses.size(); ++use) bytes += quantize(product, plan, use, lambda, scratch);
  for (size_t first = 0; first < product.packed().length(); first += codes::tile)
    multiply_strip(product, plan, first, scratch);
  for (const MatrixUse& use : product.uses) bytes += finish_use(team_.kernels(), product, use, scratch.row.data());
  return bytes;
}

uint64_t BatchedProducts::multiply(std::span<const Product> products, float lambda, bool merge) {
  plan(products, merge);
  std::atomic<uint64_t> bytes = 0;
  if (share_out_whole(products)) {  // an expert's coefficients and sums then stay in one core's cache
    team_.run(products.size(), [&](size_t task, size_t thread) {
      bytes += multiply_whole(products[order_[task]], plans_[order_[task]], lambda, scratch_[thread]);
    });
    return bytes;
  }
  for_each_use(products, [&](size_t p, size_t use, Scratch& scratch) {
    bytes += quantize(products[p], plans_[p], use, lambda, scratch);
  });
  const size_t strips = divide_up(products.front().packed().length(), codes::tile);
  team_.run(products.size() * strips, [&](size_t task, size_t thread) {
    multiply_strip(products[task / strips], plans_[task / strips], task % strips * codes::tile, scratch_[thread]);
  });
  for_each_use(products, [&](size_t p, size_t index, Scratch& scratch) {
    const MatrixUse& use = products[p].uses[index];
    bytes += finish_use(team_.kernels(), products[p], use, scratch.row.data());
  });
  return bytes;
}

}  // namespace hotrow::cpu
