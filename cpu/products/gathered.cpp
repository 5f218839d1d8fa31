#include "cpu/products/gathered.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/units.h"

namespace hotrow::cpu {
namespace {

// Rows are sorted from hot to cold, so parts take turns at this many to get even shares.
size_t turn_rows(size_t parts) { return parts <= 2 ? 128 : 64; }
constexpr size_t min_strip_outputs = 4096;

// Gathering would wait for each of these lines in turn.
void prefetch(const RowInputs& rows) {
  for (size_t row = 0; row < rows.count; row += 64 / sizeof(BFloat)) {
    __builtin_prefetch(rows.input + row);
    __builtin_prefetch(rows.mean + row);
    __builtin_prefetch(rows.scale + row);
  }
}

// A part's first rows are nearly always read, and no earlier pass prefetches them. They can arrive while it selects.
void prefetch_first_rows(const PackedMatrix& matrix, size_t first_row, size_t first_output, size_t outputs) {
  constexpr size_t most_bytes = 6 * KiB;
  if (first_row >= matrix.rows()) return;
  const CodeRows strip = matrix.rows_from(codes::coarse, first_row, first_output);
  const size_t bytes = outputs * codes::bits_of(strip.code) / 8;
  const size_t count = std::min({group_rows, most_bytes / std::max<size_t>(bytes, 1), matrix.rows() - first_row});
  for (size_t row = 0; row < count; ++row) {
    for (size_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(strip.codes + row * strip.row_bytes + byte);
  }
}

CodeRuns runs_of(const PackedMatrix& matrix, size_t first_output) {
  const codes::Runs runs = matrix.runs();
  CodeRuns strips{};
  for (const codes::Code code : codes::all) {
    if (runs.first(code) < runs.ends[code])
      strips.of[code] = matrix.rows_from(codes::plane_of(code), runs.first(code), first_output);
  }
  return strips;
}

// Fills the last pass with rows that add nothing and cost no new read.
void pad_to_pass(SharedRowList& shared) {
  for (RowList& list = shared.list; list.count % pass_rows != 0; ++list.count) {
    list.rows[list.count] = list.rows[list.count - 1];
    for (size_t use = 0; use < shared.uses; ++use) list.coefficients[use * shared.stride + list.count] = 0;
  }
}

// Zeroes the coefficients of the rows that a replayed token did not read. Returns a threshold that the others pass.
float silence_unread(const uint8_t* replay, codes::Plane plane, std::span<float> coefficients) {
  for (size_t row = 0; row < coefficients.size(); ++row) {
    if ((replay[row] >> plane & 1) == 0) coefficients[row] = 0;
  }
  return std::numeric_limits<float>::min();
}

size_t all_products(std::span<const Product> products) { return std::max(products.size(), products.front().together); }

size_t most_uses(const ProductLimits& limits) { return std::min(limits.tokens, max_shared_uses); }

// Experts differ in their number of uses, so each thread should get more than one task.
size_t shared_tasks(size_t threads, size_t products) {
  return products == 1 || threads == 1 ? threads : divide_up(2 * threads, products);
}

size_t most_sums(size_t threads, const ProductLimits& limits) {
  return std::max(limits.uses_per_token * threads, most_uses(limits) * (2 * threads + limits.uses_per_token));
}

}  // namespace

GatheredProducts::GatheredProducts(Team& team, const ProductLimits& limits)
    : team_(team),
      list_size_(2 * limits.inputs + codes::count * pass_rows + list_slack),
      sums_(most_sums(team.threads(), limits), limits.length),
      zeros_(limits.length),
      unfinished_(limits.uses_per_token) {
  first_uses_.reserve(limits.products + 1);
  for (size_t thread = 0; thread < team.threads(); ++thread) {
    scratch_.push_back({Rows(most_uses(limits), list_size_), Buffer<uint32_t>(list_size_),
                        Rows(most_uses(limits), list_size_), Buffer<float>(limits.length),
                        Buffer<int32_t>(limits.length)});
  }
}

GatheredProducts::Division GatheredProducts::divide(size_t tasks, const PackedMatrix& matrix) {
  size_t strips = std::clamp<size_t>(matrix.length() / min_strip_outputs, 1, divide_up(tasks, 2));
  while (tasks % strips != 0) --strips;
  return {strips, tasks / strips};
}

std::pair<size_t, size_t> GatheredProducts::Division::strip_of(size_t task, size_t length) const {
  const size_t width = round_up(divide_up(length, strips), codes::tile);
  const size_t first = std::min(length, task / row_parts * width);
  return {first, std::min(width, length - first)};
}

GatheredProducts::Selection GatheredProducts::select(const Product& product, float lambda, size_t part, size_t parts,
                                                     Scratch& scratch) const {
  const Kernels& kernels = team_.kernels();
  const PackedMatrix& matrix = product.packed();
  const size_t uses = product.uses.size(), rows = matrix.rows(), turn = parts == 1 ? rows : turn_rows(parts);
  for (size_t first = part * turn; first < rows; first += parts * turn) {
    prefetch(row_inputs(matrix, first, std::min(turn, rows - first)));
  }
  for (size_t first = part * turn; first < rows; first += parts * turn) {
    const RowInputs inputs = row_inputs(matrix, first, std::min(turn, rows - first));
    for (size_t u = 0; u < uses; ++u)
      kernels.coefficients(product.uses[u].input, inputs, scratch.coefficients[u] + first);
  }
  Selection selection{
      {{scratch.selected_rows.data(), scratch.selected_coefficients[0]}, uses, Rows::stride_for(list_size_)}, 0};
  RowList& list = selection.shared.list;
  Thresholds thresholds[max_shared_uses];
  for (size_t u = 0; u < uses; ++u) thresholds[u] = thresholds_for(matrix.header, lambda, product.uses[u]);
  const codes::Runs runs = matrix.runs();
  for (const codes::Code code : codes::all) {
    const codes::Plane plane = codes::plane_of(code);
    const size_t first_row = std::max(runs.first(code), product.on_gpu.of(plane)), end_row = runs.ends[code];
    RowFilter filters[max_shared_uses];
    for (size_t u = 0; u < uses; ++u) {
      filters[u] = {thresholds[u].of[code], codes::gain_of(code)};
      if (const uint8_t* replay = product.uses[u].replay)
        filters[u].threshold = silence_unread(replay, plane, {scratch.coefficients[u], rows});
    }
    size_t passed = 0;
    for (size_t start = part * turn; start < end_row; start += parts * turn) {
      const size_t first = std::max(start, first_row), end = std::min(start + turn, end_row), before = list.count;
      if (first >= end) continue;
      const float* coefficients = scratch.coefficients[0] + first;
      if (uses == 1) {
        kernels.select_rows(coefficients, end - first, filters[0], first - runs.first(code), list);
        passed += list.count - before;
      } else {
        passed +=
            kernels.select_shared_rows(coefficients, end - first, filters, first - runs.first(code), selection.shared);
      }
    }
    selection.bits_read += passed * codes::bits_of(code);
    pad_to_pass(selection.shared);
    list.ends[code] = list.count;
  }
  return selection;
}

uint64_t GatheredProducts::sum_part(const Product& product, float lambda, Division division, size_t task, RowsView sums,
                                    Scratch& scratch) const {
  const PackedMatrix& matrix = product.packed();
  const size_t part = task % division.row_parts;
  const auto [first, outputs] = division.strip_of(task, matrix.length());
  if (product.on_gpu.coarse == 0) prefetch_first_rows(matrix, part * turn_rows(division.row_parts), first, outputs);
  const CodeRuns strip = runs_of(matrix, first);
  const Selection selection = select(product, lambda, part, division.row_parts, scratch);
  if (product.uses.size() == 1) {
    team_.kernels().sum_rows(strip, selection.shared.list, outputs, sums[part] + first, scratch.totals.data());
  } else {
    team_.kernels().sum_shared_rows(strip, selection.shared, outputs, sums[part] + first,
                                    division.row_parts * sums.stride);
  }
  return selection.bits_read * outputs / 8;
}

// In a fixed order, so that runs repeat exactly.
void GatheredProducts::add_parts(RowsView parts, size_t count, size_t length) const {
  for (size_t part = 1; part < count; ++part) team_.kernels().add_scaled(parts[0], parts[part], 1, length);
}

RowsView GatheredProducts::sums_from(size_t row) const { return {sums_[row], RowsView(sums_).stride}; }

uint64_t GatheredProducts::multiply(std::span<const Product> products, float lambda) {
  const size_t tasks = team_.threads() / std::gcd(team_.threads(), all_products(products));
  const Division division = divide(tasks, products.front().packed());
  // The offsets and exact rows need no sums, so they make one more task, for the thread that would otherwise wait.
  const bool early = all_products(products) == 1 && tasks > 1 && !products.front().gpu_finishes;
  const size_t all_tasks = early ? tasks + 1 : tasks;
  for (size_t p = 0; p < products.size(); ++p) unfinished_[p].store(all_tasks, std::memory_order_relaxed);

  std::atomic<uint64_t> bytes = 0;
  team_.run(products.size() * all_tasks, [&](size_t index, size_t thread) {
    const size_t p = index / all_tasks, task = index % all_tasks;
    const Product& product = products[p];
    const MatrixUse& use = product.uses.front();
    const RowsView sums = sums_from(p * division.row_parts);
    if (task < tasks) {
      bytes += sum_part(product, lambda, division, task, sums, scratch_[thread]);
    } else {
      team_.kernels().finish(finish_of(product.packed(), zeros_.data()), use.input, use.output);
    }
    // The last task to arrive finishes the product, which saves a barrier.
    if (unfinished_[p].fetch_sub(1, std::memory_order_acq_rel) != 1) return;
    add_parts(sums, division.row_parts, product.packed().length());
    bytes += finish_product(team_.kernels(), product, use, sums[0], scratch_[thread].rotated.data(), early);
  });
  return bytes;
}

uint64_t GatheredProducts::multiply_shared(std::span<const Product> products, float lambda) {
  const size_t tasks = shared_tasks(team_.threads(), all_products(products));
  const Division division = divide(tasks, products.front().packed());
  first_uses_.assign(1, 0);
  for (const Product& product : products) first_uses_.push_back(first_uses_.back() + product.uses.size());

  std::atomic<uint64_t> bytes = 0;
  team_.run(products.size() * tasks, [&](size_t task, size_t thread) {
    const size_t p = task / tasks;
    const RowsView sums = sums_from(first_uses_[p] * division.row_parts);
    bytes += sum_part(products[p], lambda, division, task % tasks, sums, scratch_[thread]);
  });
  team_.run(first_uses_.back(), [&](size_t use, size_t thread) {
    const size_t p = std::upper_bound(first_uses_.begin(), first_uses_.end(), use) - first_uses_.begin() - 1;
    const RowsView sums = sums_from(use * division.row_parts);
    add_parts(sums, division.row_parts, products[p].packed().length());
    bytes += finish_product(team_.kernels(), products[p], products[p].uses[use - first_uses_[p]], sums[0],
                            scratch_[thread].rotated.data());
  });
  return bytes;
}

}  // namespace hotrow::cpu
