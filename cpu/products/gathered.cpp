#include "cpu/products/gathered.h"

#include <algorithm>
#include <utility>

#include "runtime/base/units.h"

namespace hotrow::cpu {
namespace {

// Gathering would wait for each of these lines in turn.
void prefetch(const RowInputs& rows) {
  for (size_t row = 0; row < rows.count; row += 64 / sizeof(BFloat)) {
    __builtin_prefetch(rows.input + row);
    __builtin_prefetch(rows.mean + row);
    __builtin_prefetch(rows.scale + row);
  }
}

// Other cores have written it. With many parts, each needs too few of its lines.
void prefetch_input(const float* input, size_t count, size_t parts) {
  if (parts <= line_floats) prefetch_floats(input, count);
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

// Calls visit(first, end) for each of the task's turns, within `rows`.
template <class Visit>
void for_each_turn(const Division& division, size_t task, IndexRange rows, Visit visit) {
  for (size_t turn = rows.first / (division.row_parts * division.turn_rows);; ++turn) {
    const size_t start = division.turn_start(task, turn);
    if (start >= rows.end) return;
    const size_t first = std::max(start, rows.first), end = std::min(start + division.turn_rows, rows.end);
    if (first < end) visit(first, end);
  }
}

}  // namespace

GatheredProducts::GatheredProducts(Team& team, const ProductLimits& limits)
    : team_(team), list_size_(2 * limits.inputs + codes::count * pass_rows + list_slack), sums_(team, limits) {
  for (size_t thread = 0; thread < team.threads(); ++thread) {
    scratch_.push_back({Rows(limits.gathered_tokens(), list_size_), Buffer<uint32_t>(list_size_),
                        Rows(limits.gathered_tokens(), list_size_), Buffer<int32_t>(limits.length)});
  }
}

GatheredProducts::Selection GatheredProducts::select(const Product& product, float lambda, const Division& division,
                                                     size_t task, Scratch& scratch) const {
  const Kernels& kernels = team_.kernels();
  const PackedMatrix& matrix = product.packed();
  const size_t uses = product.uses.size(), rows = matrix.rows();
  for (const MatrixUse& use : product.uses) prefetch_input(use.input, matrix.header.inputs, division.row_parts);
  for_each_turn(division, task, {0, rows},
                [&](size_t first, size_t end) { prefetch(row_inputs(matrix, first, end - first)); });
  for_each_turn(division, task, {0, rows}, [&](size_t first, size_t end) {
    for (size_t u = 0; u < uses; ++u)
      kernels.coefficients(product.uses[u].input, row_inputs(matrix, first, end - first),
                           scratch.coefficients[u] + first);
  });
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
    for_each_turn(division, task, {first_row, end_row}, [&](size_t first, size_t end) {
      const float* coefficients = scratch.coefficients[0] + first;
      if (uses == 1) {
        const size_t before = list.count;
        kernels.select_rows(coefficients, end - first, filters[0], first - runs.first(code), list);
        passed += list.count - before;
      } else {
        passed +=
            kernels.select_shared_rows(coefficients, end - first, filters, first - runs.first(code), selection.shared);
      }
    });
    selection.bits_read += passed * codes::bits_of(code);
    pad_to_pass(selection.shared);
    list.ends[code] = list.count;
  }
  return selection;
}

void GatheredProducts::sum_part(const Product& product, float lambda, const Division& division, size_t task,
                                RowsView sums, Scratch& scratch) const {
  const PackedMatrix& matrix = product.packed();
  const auto [first, end] = division.outputs_of(task, matrix.length());
  const size_t outputs = end - first;
  if (product.on_gpu.coarse == 0) prefetch_first_rows(matrix, division.turn_start(task, 0), first, outputs);
  const CodeRuns strip = runs_of(matrix, first);
  const Selection selection = select(product, lambda, division, task, scratch);
  float* own_sums = sums[task % division.row_parts] + first;
  if (product.uses.size() == 1) {
    team_.kernels().sum_rows(strip, selection.shared.list, outputs, own_sums, scratch.totals.data());
  } else {
    team_.kernels().sum_shared_rows(strip, selection.shared, outputs, own_sums, division.row_parts * sums.stride);
  }
  scratch.bytes_read += selection.bits_read * outputs / 8;
}

uint64_t GatheredProducts::multiply(std::span<const Product> products, size_t tokens, float lambda) {
  const PackedMatrix& matrix = products.front().packed();
  const size_t all_products = std::max(products.size(), products.front().together);
  const Division division = divide({matrix.header.inputs, matrix.length(), all_products, tokens}, team_.threads());
  sums_.start(products, division);
  team_.run(products.size() * division.tasks(), [&](size_t index, size_t thread) {
    const size_t product = index / division.tasks(), task = index % division.tasks();
    if (index < team_.threads() || all_products > 1) team_.note_shared_floats(matrix.header.inputs);
    sums_.begin_task(product, task);
    sum_part(products[product], lambda, division, task, sums_.of(product), scratch_[thread]);
    sums_.end_task(product, thread);
  });
  uint64_t bytes = sums_.finish();
  for (Scratch& scratch : scratch_) bytes += std::exchange(scratch.bytes_read, 0);
  return bytes;
}

}  // namespace hotrow::cpu
