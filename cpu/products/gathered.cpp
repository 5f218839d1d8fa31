#include "cpu/products/gathered.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/units.h"

namespace hotrow::cpu {
namespace {

// Rows are sorted from hot to cold, so parts take turns at this many to get even shares.
constexpr size_t turn_rows = 64;
constexpr size_t min_strip_bytes = 2 * KiB;

// Fills the last group with rows that add nothing and cost no new read.
void pad_to_group(RowList& list) {
  for (; list.count % group_rows != 0; ++list.count) {
    list.rows[list.count] = list.rows[list.count - 1];
    list.coefficients[list.count] = 0;
  }
}

// Zeroes the coefficients of the rows that a replayed token did not read. Returns a threshold that the others pass.
float silence_unread(const uint8_t* replay, codes::Plane plane, std::span<float> coefficients) {
  for (size_t row = 0; row < coefficients.size(); ++row) {
    if ((replay[row] >> plane & 1) == 0) coefficients[row] = 0;
  }
  return std::numeric_limits<float>::min();
}

}  // namespace

GatheredProducts::GatheredProducts(Team& team, const ProductLimits& limits)
    : team_(team), sums_(limits.uses_per_token * team.threads(), limits.length), unfinished_(limits.uses_per_token) {
  const size_t list_size = 2 * (limits.inputs + group_rows) + list_slack;
  for (size_t thread = 0; thread < team.threads(); ++thread) {
    scratch_.push_back({Buffer<float>(limits.inputs + list_slack), Buffer<uint32_t>(list_size),
                        Buffer<float>(list_size), Buffer<float>(limits.length)});
  }
}

GatheredProducts::Division GatheredProducts::divide(size_t products, const PackedMatrix& matrix) const {
  const size_t tasks = team_.threads() / std::gcd(team_.threads(), products);
  size_t strips = std::clamp<size_t>(matrix.row_bytes() / min_strip_bytes, 1, tasks);
  while (tasks % strips != 0) --strips;
  return {strips, tasks / strips};
}

GatheredProducts::Selection GatheredProducts::select(const Product& product, float lambda, size_t part, size_t parts,
                                                     Scratch& scratch) const {
  const Kernels& kernels = team_.kernels();
  const PackedMatrix& matrix = product.packed();
  const MatrixUse& use = product.uses.front();
  const Thresholds thresholds = thresholds_for(matrix.header, lambda, use);
  const size_t rows = matrix.rows(), turn = parts == 1 ? rows : turn_rows;
  float* coefficients = scratch.coefficients.data();
  for (size_t first = part * turn; first < rows; first += parts * turn) {
    kernels.coefficients(use.input, row_inputs(matrix, first, std::min(turn, rows - first)), coefficients + first);
  }
  Selection selection{{scratch.selected_rows.data(), scratch.selected_coefficients.data(), 0, 0}, 0};
  const auto select_plane = [&](codes::Plane plane, size_t first_row, size_t end_row, RowFilter filter) {
    if (use.replay != nullptr) filter.threshold = silence_unread(use.replay, plane, {coefficients, rows});
    RowList& list = selection.list;
    const size_t before = list.count;
    for (size_t start = part * turn; start < end_row; start += parts * turn) {
      const size_t first = std::max(start, first_row), end = std::min(start + turn, end_row);
      if (first < end) kernels.select_rows(coefficients + first, end - first, filter, plane * rows + first, list);
    }
    selection.rows_read += list.count - before;
    pad_to_group(list);
  };
  select_plane(codes::coarse, product.on_gpu.coarse, rows, {thresholds.coarse, 1});
  selection.list.coarse_count = selection.list.count;
  select_plane(codes::fine, product.on_gpu.fine, matrix.header.fine_rows, {thresholds.fine, codes::fine_scale});
  return selection;
}

uint64_t GatheredProducts::multiply(std::span<const Product> products, float lambda) {
  const Kernels& kernels = team_.kernels();
  const size_t length = products.front().packed().length();
  const Division division = divide(products.size(), products.front().packed());
  const size_t tasks = division.strips * division.row_parts;
  const size_t strip = round_up(divide_up(length, division.strips), codes::tile);
  for (size_t p = 0; p < products.size(); ++p) unfinished_[p].store(tasks, std::memory_order_relaxed);

  std::atomic<uint64_t> bytes = 0;
  team_.run(products.size() * tasks, [&](size_t task, size_t thread) {
    const size_t p = task / tasks, part = task % division.row_parts;
    const size_t first = std::min(length, task % tasks / division.row_parts * strip);
    const size_t outputs = std::min(strip, length - first);
    const PackedMatrix& matrix = products[p].packed();
    const Selection selection = select(products[p], lambda, part, division.row_parts, scratch_[thread]);
    kernels.sum_rows({matrix.codes.data() + first / 2, matrix.row_bytes()}, selection.list, outputs,
                     sums_[p * division.row_parts + part] + first);
    bytes += selection.rows_read * outputs / 2;

    // The last task to arrive finishes the product, adding the parts in a fixed order so that runs repeat exactly.
    if (unfinished_[p].fetch_sub(1, std::memory_order_acq_rel) != 1) return;
    float* total = sums_[p * division.row_parts];
    for (size_t other = 1; other < division.row_parts; ++other) {
      kernels.add_scaled(total, sums_[p * division.row_parts + other], 1, length);
    }
    bytes += finish_product(kernels, products[p], products[p].uses.front(), total, scratch_[thread].rotated.data());
  });
  return bytes;
}

}  // namespace hotrow::cpu
