#include "cpu/products/partial_sums.h"

#include <algorithm>

#include "runtime/base/units.h"

namespace hotrow::cpu {
namespace {

// Products that a GPU leaves to the CPU may be fewer than a token's, and then each has more parts.
size_t most_sums(size_t threads, const ProductLimits& limits) {
  return limits.gathered_tokens() * most_tasks(limits.uses_per_token, threads);
}

// A rotation of this many multiplications is worth a job of its own.
bool is_worth_sharing(const Rotation& rotation) {
  return rotation.blocks > 1 && rotation.blocks * rotation.length > 40'000;
}

}  // namespace

PartialSums::PartialSums(Team& team, const ProductLimits& limits)
    : team_(team),
      sums_(most_sums(team.threads(), limits), limits.length),
      rotated_(team.threads(), limits.length),
      zeros_(limits.length),
      unfinished_(limits.gathered_tokens() * limits.uses_per_token) {
  first_uses_.reserve(limits.products + 1);
}

void PartialSums::start(std::span<const Product> products, const Division& division) {
  products_ = products;
  division_ = division;
  first_uses_.assign(1, 0);
  for (const Product& product : products) first_uses_.push_back(first_uses_.back() + product.uses.size());
  const size_t uses = first_uses_.back(), floats = division.row_parts * products.front().packed().length();
  slices_ = tasks_for_floats(floats, std::max<size_t>(1, team_.threads() / uses));
  by_last_task_ = slices_ == 1 && (uses == products.size() || products.size() >= 2 * team_.threads());
  for (size_t use = 0; use < uses; ++use)
    unfinished_[use].left.store(by_last_task_ ? division.tasks() : slices_, std::memory_order_relaxed);
}

PartialSums::Use PartialSums::use_at(size_t index) const {
  const size_t product = std::ranges::upper_bound(first_uses_, index) - first_uses_.begin() - 1;
  return {products_[product], products_[product].uses[index - first_uses_[product]], sums_from(index)};
}

// The offsets and exact rows need no sums, so the tasks share them out.
void PartialSums::begin_task(size_t product, size_t task) const {
  if (products_[product].gpu_finishes) return;
  const PackedMatrix& matrix = products_[product].packed();
  const IndexRange outputs = part_of(matrix.length(), task, division_.tasks(), codes::unit);
  for (const MatrixUse& use : products_[product].uses)
    team_.kernels().finish(finish_of(matrix, zeros_.data(), outputs), use.input, use.output + outputs.first);
}

void PartialSums::end_task(size_t product, size_t thread) {
  if (!by_last_task_ || !unfinished_[product].arrive_last()) return;
  for (size_t index = first_uses_[product]; index < first_uses_[product + 1]; ++index) {
    const Use use = use_at(index);
    add_parts(use, {0, use.product.packed().length()});
    rotate_and_finish(use, thread);
  }
}

void PartialSums::add_parts(const Use& use, IndexRange outputs) const {
  const size_t count = outputs.end - outputs.first;
  team_.note_shared_floats(division_.row_parts * count);
  for (size_t part = 1; part < division_.row_parts; ++part)
    team_.kernels().add_scaled(use.parts[0] + outputs.first, use.parts[part] + outputs.first, 1, count);
}

// The rotation's second step, and the scales.
void PartialSums::mix_blocks(const Use& use, IndexRange pairs, IndexRange columns, size_t thread) const {
  const PackedMatrix& matrix = use.product.packed();
  float* output = use.use.output;
  team_.kernels().mix_blocks(matrix.rotation, use.parts[0], pairs, columns,
                             use.product.gpu_finishes ? output : rotated_[thread]);
  if (use.product.gpu_finishes) return;
  const auto finish_block = [&](size_t block) {
    team_.note_shared_floats(columns.end - columns.first);
    const size_t start = block * matrix.rotation.block;
    Finish finish = finish_of(matrix, rotated_[thread], {start + columns.first, start + columns.end});
    finish.offset = output + start + columns.first;
    finish.exact_rows = 0;
    team_.kernels().finish(finish, nullptr, output + start + columns.first);
  };
  for (size_t pair = pairs.first; pair < pairs.end; ++pair) {
    finish_block(pair);
    if (pair > 0) finish_block(matrix.rotation.mirror(pair));
  }
}

void PartialSums::rotate_and_finish(const Use& use, size_t thread) const {
  const Rotation& rotation = use.product.packed().rotation;
  team_.kernels().hadamard_blocks(use.parts[0], rotation.blocks, rotation.block);
  mix_blocks(use, {0, rotation.pairs()}, {0, rotation.block}, thread);
}

void PartialSums::add_in_slices() {
  const size_t length = products_.front().packed().length();
  team_.run(first_uses_.back() * slices_, [&](size_t task, size_t thread) {
    const Use use = use_at(task / slices_);
    add_parts(use, part_of(length, task % slices_, slices_, codes::unit));
    if (!unfinished_[task / slices_].arrive_last()) return;
    if (slices_ > 1) team_.note_shared_floats(length);
    rotate_and_finish(use, thread);
  });
}

// First by whole blocks, and then across them.
void PartialSums::rotate_in_slices() {
  const Rotation& rotation = products_.front().packed().rotation;
  const size_t uses = first_uses_.back(), by_blocks = std::min(slices_, rotation.blocks);
  team_.run(uses * by_blocks, [&](size_t task, size_t /*thread*/) {
    const Use use = use_at(task / by_blocks);
    const auto [first, end] = part_of(rotation.blocks, task % by_blocks, by_blocks, 1);
    add_parts(use, {first * rotation.block, end * rotation.block});
    team_.kernels().hadamard_blocks(use.parts[0] + first * rotation.block, end - first, rotation.block);
  });
  const size_t across = std::min(slices_, rotation.block / codes::unit), down = slices_ / across;
  team_.run(uses * across * down, [&](size_t task, size_t thread) {
    const IndexRange columns = part_of(rotation.block, task % across, across, codes::unit);
    team_.note_shared_floats(rotation.blocks * (columns.end - columns.first));
    mix_blocks(use_at(task / across / down), part_of(rotation.pairs(), task / across % down, down, 1), columns, thread);
  });
}

uint64_t PartialSums::finish() {
  if (slices_ > 1 && is_worth_sharing(products_.front().packed().rotation)) {
    rotate_in_slices();
  } else if (!by_last_task_) {
    add_in_slices();
  }
  uint64_t bytes = 0;
  for (const Product& product : products_)
    bytes += product.gpu_finishes ? 0 : product.uses.size() * product.packed().fixed_bytes();
  return bytes;
}

}  // namespace hotrow::cpu
