#pragma once

#include "cpu/kernels/vector_common.h"

// Selection and the int8 products over packed rows.
namespace hotrow::cpu {
namespace {

template <class V>
HOTROW_INLINE typename V::I offset_levels(codes::Plane plane) {
  return V::add_bytes(V::byte_table(codes::bases[plane]), V::broadcast_byte(codes::level_offset));
}

// Each 32-bit lane of a quad holds one byte of codes from each of the four rows.
template <class V>
HOTROW_INLINE void interleave(const typename V::I (&rows)[4], typename V::I (&quads)[4]) {
  const auto low01 = V::zip_low_bytes(rows[0], rows[1]), low23 = V::zip_low_bytes(rows[2], rows[3]);
  const auto high01 = V::zip_high_bytes(rows[0], rows[1]), high23 = V::zip_high_bytes(rows[2], rows[3]);
  quads[0] = V::zip_low_pairs(low01, low23);
  quads[1] = V::zip_high_pairs(low01, low23);
  quads[2] = V::zip_low_pairs(high01, high23);
  quads[3] = V::zip_high_pairs(high01, high23);
}

// The codes before a quad's low nibbles: the high ones of the quad before, or for the first, of the last in the ring.
template <class V>
HOTROW_INLINE typename V::I codes_before(const typename V::I (&quads)[4], size_t q) {
  return q > 0 ? V::high_nibbles(quads[q - 1]) : V::turn_words(V::high_nibbles(quads[3]));
}

// Vector i of the eight that four rows' codes become. Each 32-bit lane has the rows' levels for one output.
template <class V>
HOTROW_INLINE typename V::I levels_of(const typename V::I (&quads)[4], typename V::I table, size_t i) {
  const auto low = V::low_nibbles(quads[i / 2]);
  return i % 2 == 0 ? V::add_bytes(V::look_up(table, low), codes_before<V>(quads, i / 2))
                    : V::add_bytes(V::look_up(table, V::high_nibbles(quads[i / 2])), low);
}

// The i-th of `count`, taken from the two ends in turn.
HOTROW_INLINE size_t from_the_ends(size_t i, size_t count) { return i % 2 == 0 ? i / 2 : count - 1 - i / 2; }

// Calls step(byte, output, run) for each vector's worth of a row's codes, starting at that byte. The eight vectors
// that it yields belong at outputs `output + i * run`, and hold the smaller of `run` and V::lanes outputs each.
template <class V, class Step>
HOTROW_INLINE void for_each_code_vector(size_t outputs, Step step, bool inwards = false) {
  const size_t tiles = outputs / codes::tile, end = tiles * codes::tile;
  for (size_t i = 0; i < tiles; ++i) {
    const size_t first = (inwards ? from_the_ends(i, tiles) : i) * codes::tile;
    for (size_t lane = 0; lane < 16; lane += V::lanes) step(first / 2 + 4 * lane, first + lane, 16);
  }
  if (end < outputs) step(end / 2, end, 8);
}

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

template <class V>
void coefficients(const float* x, RowInputs rows, float* out) {
  for_each_vector<V>(rows.count, [&](size_t first, size_t count) {
    const auto inputs = V::gather(x, widen_first<V>(rows.input + first, count));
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

// Rows whose length is a power of two fall in the same sets of the L1 cache, which has as few as eight ways.
constexpr size_t pass_rows = 8;

// Adds pass_rows rows to the sums, and meanwhile prefetches as many later ones, which the hardware cannot guess. It
// does so four rows at a time, since memory serves a few fast streams better than many slow ones.
template <class V>
HOTROW_INLINE void add_rows(CodeRows plane, typename V::I table, const uint32_t* numbers, const uint32_t* later_numbers,
                            const int8_t* coefficients, Quantized scaling, size_t outputs, float* sums) {
  const uint8_t* rows[pass_rows];
  const uint8_t* later_rows[pass_rows];
  HOTROW_UNROLL
  for (size_t r = 0; r < pass_rows; ++r) {
    rows[r] = plane.codes + numbers[r] * plane.row_bytes;
    later_rows[r] = plane.codes + later_numbers[r] * plane.row_bytes;
  }
  const uint8_t* const* later = later_rows;
  const size_t lines = (outputs + codes::tile - 1) / codes::tile;
  // The hardware's own prefetching would run past the end of a short row, into one that may be skipped.
  const bool inwards = lines <= 16;
  size_t line = 0;
  const auto prefetch = [&]() __attribute__((always_inline)) {
    const size_t byte = 64 * (inwards ? from_the_ends(line, lines) : line);
    HOTROW_UNROLL
    for (size_t i = 0; i < 4; ++i) __builtin_prefetch(later[i] + byte);
    if (++line == lines) line = 0, later += 4;
  };
  const typename V::I weights[] = {broadcast_quad<V>(coefficients), broadcast_quad<V>(coefficients + 4)};

  for_each_code_vector<V>(
      outputs,
      [&](size_t byte, size_t output, size_t run) __attribute__((always_inline)) {
        const size_t count = smaller(run, V::lanes);
        typename V::I quads[2][4];
        HOTROW_UNROLL
        for (size_t half = 0; half < 2; ++half) {
          typename V::I loaded[4];
          HOTROW_UNROLL
          for (size_t i = 0; i < 4; ++i) loaded[i] = V::load_ints(rows[4 * half + i] + byte, count);
          interleave<V>(loaded, quads[half]);
          if (half * sizeof loaded % 256 == 0) prefetch();  // four lines for every four that are loaded
        }
        HOTROW_UNROLL
        for (size_t i = 0; i < 8; ++i) {
          const auto total = V::dot_pair(V::broadcast_int(scaling.offset),
                                         {levels_of<V>(quads[0], table, i), levels_of<V>(quads[1], table, i)}, weights);
          float* sum = sums + output + i * run;
          V::store(sum, V::fma(V::to_floats(total), V::broadcast(scaling.scale), V::load(sum, count)), count);
        }
      },
      inwards);
}

template <class V>
void sum_rows(CodeRows plane, RowList list, size_t outputs, float* sums) {
  __builtin_memset(sums, 0, outputs * sizeof(float));
  for (size_t first = 0; first < list.count; first += group_rows) {
    const auto table = offset_levels<V>(first < list.coarse_count ? codes::coarse : codes::fine);
    typename V::F values[group_rows / V::lanes];
    HOTROW_UNROLL
    for (size_t i = 0; i < group_rows / V::lanes; ++i) values[i] = V::load(list.coefficients + first + i * V::lanes);
    alignas(16) int8_t quantized[group_rows];
    Quantized scaling = quantize<V>(values, quantized);
    const size_t next = smaller(first + group_rows, list.count - group_rows);
    for (size_t r = 0; r < group_rows; r += pass_rows, scaling.offset = 0) {
      add_rows<V>(plane, table, list.rows + first + r, list.rows + next + r, quantized + r, scaling, outputs, sums);
    }
  }
}

template <class V>
size_t quantize_block(const float* coefficients, size_t size, RowFilter filter, CoefficientBlock& block) {
  typename V::F kept[block_rows / V::lanes] = {};
  size_t passed = 0;
  for_each_vector<V>(size, [&](size_t first, size_t count) {
    const auto values = V::load(coefficients + first, count);
    const uint32_t mask = V::not_below(V::abs(values), V::broadcast(filter.threshold)) & ((1U << count) - 1);
    kept[first / V::lanes] = V::keep(mask, values);
    passed += static_cast<size_t>(__builtin_popcount(mask));
  });
  const Quantized scaling = quantize<V>(kept, block.values);
  block.scale = scaling.scale * filter.gain / 2;
  block.offset = static_cast<int32_t>(2 * static_cast<uint32_t>(scaling.offset));
  return passed;
}

// As the scalar unpack_tile, on levels with their offsets.
template <class V>
HOTROW_INLINE typename V::I merge_levels(typename V::I coarse, typename V::I fine) {
  constexpr int excess = codes::level_offset / 2;
  const auto rounded = V::halve_bytes(V::add_bytes(fine, coarse & V::broadcast_byte(1)));
  const auto sum = V::add_bytes(V::add_bytes(coarse, coarse), rounded);
  return V::add_bytes(
      V::clamp_bytes(sum, V::broadcast_byte(1 + excess), V::broadcast_byte(static_cast<int8_t>(127 + excess))),
      V::broadcast_byte(-excess));
}

template <class V>
void unpack_tile(CodeRows plane, const uint8_t* fine, TileShape shape, WeightTile& tile) {
  const auto table = offset_levels<V>(shape.plane), fine_table = offset_levels<V>(codes::fine);
  for (size_t r = 0; r < shape.rows; r += 4) {
    for_each_code_vector<V>(
        shape.outputs, [&](size_t byte, size_t output, size_t run) __attribute__((always_inline)) {
          const size_t count = smaller(run, V::lanes);
          typename V::I quads[4], merged[8];
          const auto load_quads = [&](const uint8_t* first_row) __attribute__((always_inline)) {
            typename V::I loaded[4];
            HOTROW_UNROLL
            for (size_t i = 0; i < 4; ++i) {  // rows past the end repeat the last; their coefficients are zero
              loaded[i] = V::load_ints(first_row + smaller(r + i, shape.rows - 1) * plane.row_bytes + byte, count);
            }
            interleave<V>(loaded, quads);
          };
          load_quads(plane.codes);
          HOTROW_UNROLL
          for (size_t i = 0; i < 8; ++i) merged[i] = levels_of<V>(quads, table, i);
          if (fine != nullptr) load_quads(fine);
          HOTROW_UNROLL
          for (size_t i = 0; i < 8; ++i) {
            merged[i] = fine != nullptr ? merge_levels<V>(merged[i], levels_of<V>(quads, fine_table, i))
                                        : V::add_bytes(merged[i], merged[i]);
          }
          HOTROW_UNROLL
          for (size_t i = 0; i < 8; ++i) V::store_ints(tile.values[r / 4][output + i * run], merged[i], count);
        });
  }
}

// One register block: V::tile_tokens tokens by V::tile_vectors vectors of outputs.
template <class V>
HOTROW_INLINE void multiply_registers(const WeightTile& tile, size_t rows, size_t output,
                                      const CoefficientBlock* blocks, float* sums) {
  constexpr size_t tokens = V::tile_tokens, vectors = V::tile_vectors;
  typename V::I totals[tokens][vectors];
  HOTROW_UNROLL
  for (size_t t = 0; t < tokens; ++t) {
    HOTROW_UNROLL
    for (size_t v = 0; v < vectors; ++v) totals[t][v] = V::broadcast_int(blocks[t].offset);
  }
  size_t quad = 0;
  do {
    typename V::I levels[vectors];
    HOTROW_UNROLL
    for (size_t v = 0; v < vectors; ++v) levels[v] = V::load_ints(tile.values[quad][output + v * V::lanes], V::lanes);
    HOTROW_UNROLL
    for (size_t t = 0; t < tokens; ++t) {
      const auto weights = broadcast_quad<V>(blocks[t].values + 4 * quad);
      HOTROW_UNROLL
      for (size_t v = 0; v < vectors; ++v) totals[t][v] = V::dot(totals[t][v], levels[v], weights);
    }
  } while (4 * ++quad < rows);
  HOTROW_UNROLL
  for (size_t t = 0; t < tokens; ++t) {
    const auto scale = V::broadcast(blocks[t].scale);
    HOTROW_UNROLL
    for (size_t v = 0; v < vectors; ++v) {
      float* sum = sums + t * codes::tile + output + v * V::lanes;
      V::store(sum, V::fma(V::to_floats(totals[t][v]), scale, V::load(sum)));
    }
  }
}

template <class V>
void multiply_tile(const WeightTile& tile, TileShape shape, const CoefficientBlock* blocks, float* sums) {
  for (size_t output = 0; output < shape.outputs; output += V::tile_vectors * V::lanes) {
    for (size_t token = 0; token < token_step; token += V::tile_tokens) {
      multiply_registers<V>(tile, shape.rows, output, blocks + token, sums + token * codes::tile);
    }
  }
}

template <class V>
void dot_rows(CodeRows plane, codes::Plane which, const uint32_t* rows, size_t size, const int8_t* x, int32_t* dots) {
  const auto table = offset_levels<V>(which);
  static constexpr int8_t byte_before[codes::piece] = {15, 12, 13, 14, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const auto earlier_bytes = V::byte_table(byte_before);
  const size_t rows_ahead = 1 + 4096 / plane.row_bytes;
  for (size_t i = 0; i < size; ++i) {
    const uint8_t* row = plane.codes + rows[i] * plane.row_bytes;
    const uint8_t* later_row = plane.codes + rows[smaller(i + rows_ahead, size - 1)] * plane.row_bytes;
    auto low = V::broadcast_int(0), high = low;
    for_each_vector<V>(plane.row_bytes / 4, [&](size_t word, size_t count) {
      __builtin_prefetch(later_row + 4 * word);
      const auto bytes = V::load_ints(row + 4 * word, count), lows = V::low_nibbles(bytes),
                 highs = V::high_nibbles(bytes);
      low = V::dot(low, V::add_bytes(V::look_up(table, lows), V::look_up(highs, earlier_bytes)),
                   V::load_ints(x + 4 * word, count));
      high = V::dot(high, V::add_bytes(V::look_up(table, highs), lows),
                    V::load_ints(x + plane.row_bytes + 4 * word, count));
    });
    dots[i] = V::sum_ints(V::add_ints(low, high));
  }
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
