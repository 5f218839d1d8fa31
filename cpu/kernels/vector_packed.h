#pragma once

#include <utility>

#include "cpu/kernels/vector_levels.h"

// Selection, and one token's int8 products over packed rows.
namespace hotrow::cpu {
namespace {

template <class V>
HOTROW_INLINE typename V::I broadcast_quad(const int8_t* values) {
  int32_t quad = 0;
  __builtin_memcpy(&quad, values, sizeof quad);
  return V::broadcast_int(quad);
}

struct Quantized {
  float scale;
  int32_t offset;
};

template <class V, size_t Vectors>
HOTROW_INLINE Quantized quantize(const typename V::F (&values)[Vectors], int8_t* out) {
  auto peak = V::zero();
  HOTROW_UNROLL
  for (size_t i = 0; i < Vectors; ++i) peak = V::max(peak, V::abs(values[i]));
  const float size = V::largest(peak);
  const auto inverse = V::broadcast(127 / (size > 1e-30F ? size : 1e-30F));
  auto total = V::broadcast_int(0);
  HOTROW_UNROLL
  for (size_t i = 0; i < Vectors; ++i) {
    const auto rounded = V::round(values[i] * inverse);
    V::store_as_bytes(out + i * V::lanes, rounded);
    total = V::add_ints(total, rounded);
  }
  return {size / 127, static_cast<int32_t>(static_cast<uint32_t>(V::sum_ints(total)) * -codes::level_offset)};
}

// Of `count` values, a multiple of 8 up to `Most`. `out` has room for the latter.
template <class V, size_t Most>
HOTROW_INLINE Quantized quantize_first(const float* values, size_t count, int8_t* out) {
  typename V::F loaded[Most / V::lanes];
  HOTROW_UNROLL
  for (size_t i = 0; i < Most; i += V::lanes)
    loaded[i / V::lanes] = i < count ? V::load(values + i, smaller(count - i, V::lanes)) : V::zero();
  return quantize<V>(loaded, out);
}

// On Zen 5, the gather instruction takes twice as long as these loads.
template <class V, size_t... Lanes>
HOTROW_INLINE typename V::F gather(const float* from, const uint16_t* indices, size_t count,
                                   std::index_sequence<Lanes...> /*lanes*/) {
  return typename V::F{from[indices[Lanes < count ? Lanes : 0]]...};
}

template <class V>
void coefficients(const float* x, RowInputs rows, float* out) {
  for_each_vector<V>(
      rows.count, [&](size_t first, size_t count) __attribute__((always_inline)) {
        const auto inputs = gather<V>(x, rows.input + first, count, std::make_index_sequence<V::lanes>());
        V::store(out + first,
                 (inputs - widen_first<V>(rows.mean + first, count)) * widen_first<V>(rows.scale + first, count));
      });
}

template <class V>
void select_rows(const float* coefficients, size_t size, RowFilter filter, uint32_t first_row, RowList& list) {
  size_t end = list.count;
  uint32_t* const rows = list.rows;
  float* const selected = list.coefficients;
  for_each_vector<V>(size, [&](size_t first, size_t count) {
    const auto values = V::load(coefficients + first, count);
    const uint32_t passed = V::not_below(V::abs(values), V::broadcast(filter.threshold)) & ((1U << count) - 1);
    V::compress(passed, first_row + static_cast<uint32_t>(first), values * V::broadcast(filter.gain), rows + end,
                selected + end);
    end += static_cast<size_t>(__builtin_popcount(passed));
  });
  list.count = end;
}

// Sums pass_rows rows, and meanwhile prefetches as many later ones, which the hardware cannot guess. It
// does so four rows at a time, since memory serves a few fast streams better than many slow ones. Each vector of totals
// begins as start(output, count), and ends in finish(output, count, totals).
template <class V, uint32_t Bits, class Start, class Finish>
HOTROW_INLINE void add_rows(const LevelTables<V, Bits>& tables, const uint8_t* const* rows,
                            const uint8_t* const* later_rows, const int8_t* coefficients, size_t outputs, Start start,
                            Finish finish) {
  const size_t lines = (outputs * Bits / 8 + 63) / 64;
  // The hardware's own prefetching would run past the end of a short row, into one that may be skipped.
  // With AVX2 it helps more than it wastes: on Zen 3, going inwards loses a fifth.
  const bool inwards = V::lanes == 16 && lines <= 16;
  size_t line = 0, later = 0, bytes_ahead = 0;
  const auto prefetch = [&]() __attribute__((always_inline)) {  // four lines for every four that are loaded
    bytes_ahead += V::lanes * Bits;
    if (bytes_ahead < 64) return;
    bytes_ahead -= 64;
    const size_t byte = 64 * (inwards ? from_the_ends(line, lines) : line);
    HOTROW_UNROLL
    for (size_t i = 0; i < 4; ++i) __builtin_prefetch(later_rows[later + i] + byte);
    if (++line < lines) return;
    line = 0;
    later = 4;
  };
  const typename V::I weights[] = {broadcast_quad<V>(coefficients), broadcast_quad<V>(coefficients + 4)};

  for_each_ring_vector<V>(
      outputs,
      [&](size_t ring, size_t output, size_t run) __attribute__((always_inline)) {
        const size_t count = smaller(run, V::lanes);
        Quads<V> quads[2];
        HOTROW_UNROLL
        for (size_t half = 0; half < 2; ++half) {
          quads[half] = load_quads<V, Bits>([&](size_t i) { return rows[4 * half + i]; }, ring, count);
          prefetch();
        }
        HOTROW_UNROLL
        for (uint32_t i = 0; i < 8; ++i) {
          const size_t first = output + i * run;
          finish(first, count,
                 V::dot_pair(start(first, count), {tables.levels(quads[0], i), tables.levels(quads[1], i)}, weights));
        }
      },
      inwards);
}

// The list's entries of one code, from `first` on. A group's two passes add up in `totals`, and are scaled once.
template <class V, uint32_t Bits>
void add_run(const CodeRuns& runs, const RowList& list, codes::Code code, size_t first, size_t outputs, float* sums,
             int32_t* totals) {
  using I = typename V::I;
  const LevelTables<V, Bits> tables(code);
  const CodeRows run = runs.of[code];
  for (; first < list.ends[code]; first += group_rows) {
    const size_t size = smaller(group_rows, list.ends[code] - first);
    alignas(16) int8_t quantized[group_rows];
    const Quantized scaling = quantize_first<V, group_rows>(list.coefficients + first, size, quantized);
    const auto pass = [&](size_t done, auto start, auto finish) __attribute__((always_inline)) {
      const uint8_t *rows[pass_rows], *later_rows[pass_rows];
      for (size_t r = 0; r < pass_rows; ++r) {
        rows[r] = run.codes + list.rows[first + done + r] * run.row_bytes;
        later_rows[r] = listed_row(runs, list, first + done + r + group_rows);
      }
      add_rows<V>(tables, rows, later_rows, quantized + done, outputs, start, finish);
    };
    const auto offset = [scaling](size_t, size_t) { return V::broadcast_int(scaling.offset); };
    const auto kept = [totals](size_t output, size_t count) { return V::load_ints(totals + output, count); };
    const auto keep = [totals](size_t output, size_t count, I total) { V::store_ints(totals + output, total, count); };
    const auto add = [sums, scaling](size_t output, size_t count, I total) {
      V::store(sums + output, V::fma(V::to_floats(total), V::broadcast(scaling.scale), V::load(sums + output, count)),
               count);
    };
    if (size == pass_rows) return pass(0, offset, add);
    pass(0, offset, keep);
    pass(pass_rows, kept, add);
  }
}

template <class V>
void sum_rows(const CodeRuns& runs, const RowList& list, size_t outputs, float* sums, int32_t* scratch) {
  __builtin_memset(sums, 0, outputs * sizeof(float));
  size_t first = 0;
  for (const codes::Code code : codes::all) {
    if (first == list.ends[code]) continue;
    with_bits_of(code, [&]<uint32_t Bits>() { add_run<V, Bits>(runs, list, code, first, outputs, sums, scratch); });
    first = list.ends[code];
  }
}

// Byte 4q + e of a ring's vector is for weights 2q and 2q + 1 of chain e, which lie in the two halves of the row.
template <class V, uint32_t Bits>
void dot_rows_of(CodeRows plane, const uint32_t* rows, size_t size, const int8_t* x, int32_t* dots) {
  const LevelTables<V, Bits> tables(plane.code);
  static constexpr int8_t byte_before[16] = {15, 12, 13, 14, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  static constexpr int8_t words_twice[16] = {0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 7};
  static constexpr int8_t even_word_shifts[16] = {4, 0, 0, 0, 0, 0, 0, 0, 4};
  const auto earlier_bytes = V::byte_table(byte_before);
  const size_t rows_ahead = 1 + prefetch_bytes / plane.row_bytes, half = 4 * plane.row_bytes / Bits;
  for (size_t i = 0; i < size; ++i) {
    const uint8_t* row = plane.codes + rows[i] * plane.row_bytes;
    const uint8_t* later_row = plane.codes + rows[smaller(i + rows_ahead, size - 1)] * plane.row_bytes;
    auto first = V::broadcast_int(0), second = first;
    for_each_vector<V>(half / 4, [&](size_t word, size_t count) {
      __builtin_prefetch(later_row + Bits * word);
      auto bytes = V::template load_rings<Bits>(row + Bits * word, count);
      if constexpr (Bits == 2)  // both weights have step q, which becomes the high nibble
        bytes = V::shift_ints_left(V::look_up(bytes, V::byte_table(words_twice)), V::byte_table(even_word_shifts));
      const auto highs = V::high_nibbles(bytes), lows = Bits == 2 ? highs : V::low_nibbles(bytes);
      const auto before = V::look_up(highs, earlier_bytes);
      first = V::dot(first, tables.levels(0, lows, before), V::load_ints(x + 4 * word, count));
      second =
          V::dot(second, tables.levels(1, highs, Bits == 2 ? before : lows), V::load_ints(x + half + 4 * word, count));
    });
    dots[i] = V::sum_ints(V::add_ints(first, second));
  }
}

template <class V>
void dot_rows(CodeRows plane, const uint32_t* rows, size_t size, const int8_t* x, int32_t* dots) {
  if (codes::bits_of(plane.code) == 4) return dot_rows_of<V, 4>(plane, rows, size, x, dots);
  dot_rows_of<V, 2>(plane, rows, size, x, dots);
}

template <class V>
uint32_t sum(const uint32_t* words, size_t size) {
  const size_t quarter = size / 4;  // four streams keep more cache misses in flight than one
  auto total = V::broadcast_int(0);
  for (size_t i = 0; i < quarter; i += V::lanes) {
    HOTROW_UNROLL
    for (size_t s = 0; s < 4; ++s) total = V::add_ints(total, V::load_ints(words + s * quarter + i, V::lanes));
  }
  return static_cast<uint32_t>(V::sum_ints(total));
}

}  // namespace
}  // namespace hotrow::cpu
