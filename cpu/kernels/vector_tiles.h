#pragma once

#include "cpu/kernels/vector_packed.h"

// The int8 GEMM of packed rows: a tile of weights is unpacked once, for all the tokens of a batch.
namespace hotrow::cpu {
namespace {

// Without VNNI, an output has two sums of 16 bits: of the first two rows in every four, and of the others. They are
// widened after a run of at most this many quads of rows. They wrap, so only the run's final sums must fit.
constexpr size_t longest_run = 8, shortest_run = 2;
static_assert(2 * shortest_run * 127 * (2 * codes::greatest_level + 1) <= INT16_MAX);

// The longest run in which no levels up to `greatest` can overflow with these coefficients.
template <class V>
HOTROW_INLINE uint8_t safe_run(const int8_t* values, int greatest) {
  for (size_t run = longest_run; run > shortest_run; run /= 2) {
    auto largest = V::broadcast_int(0);
    HOTROW_UNROLL
    for (size_t first = 0; first < block_rows; first += 4 * V::lanes) {
      const auto sizes = V::abs_bytes(V::load_ints(values + first, V::lanes));
      largest = V::max_words(largest, V::run_sums(sizes, run));
    }
    if (!V::any_word_over(largest, INT16_MAX / greatest)) return static_cast<uint8_t>(run);
  }
  return shortest_run;
}

template <class V>
size_t quantize_block(const float* coefficients, size_t size, RowFilter filter, bool merged, CoefficientBlock& block) {
  typename V::F kept[block_rows / V::lanes] = {};
  size_t passed = 0;
  for_each_vector<V>(size, [&](size_t first, size_t count) {
    const auto values = V::load(coefficients + first, count);
    const uint32_t mask = V::not_below(V::abs(values), V::broadcast(filter.threshold)) & ((1U << count) - 1);
    kept[first / V::lanes] = V::keep(mask, values);
    passed += static_cast<size_t>(__builtin_popcount(mask));
  });
  const Quantized scaling = quantize<V>(kept, block.values);
  const int steps = merged ? 2 : 1;  // in a level
  block.scale = scaling.scale * filter.gain / static_cast<float>(steps);
  block.offset = static_cast<int32_t>(steps * static_cast<uint32_t>(scaling.offset));
  if constexpr (!V::vnni) block.safe_run = safe_run<V>(block.values, steps * (codes::greatest_level + 1) - 1);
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

// Stores combine(levels, the place in the tile).
template <class V, uint32_t Bits, class Combine>
HOTROW_INLINE void unpack_plane(CodeRows plane, TileShape shape, WeightTile& tile, Combine combine) {
  const LevelTables<V, Bits> tables(plane.code);
  for (size_t r = 0; r < shape.rows; r += 4) {
    // Rows past the end repeat the last; their coefficients are zero.
    const auto row_at = [&](size_t i) { return plane.codes + smaller(r + i, shape.rows - 1) * plane.row_bytes; };
    for_each_ring_vector<V>(
        shape.outputs, [&](size_t ring, size_t output, size_t run) __attribute__((always_inline)) {
          const size_t count = smaller(run, V::lanes);
          const Quads<V> quads = load_quads<V, Bits>(row_at, ring, count);
          HOTROW_UNROLL
          for (uint32_t i = 0; i < 8; ++i) {
            uint8_t* place = tile.values[r / 4][output + i * run];
            V::store_ints(place, combine(tables.levels(quads, i), place, count), count);
          }
        });
  }
}

template <class V>
void unpack_tile(CodeRows plane, const CodeRows* fine, TileShape shape, WeightTile& tile) {
  using I = typename V::I;
  tile.level_offset = fine == nullptr ? codes::level_offset : 2 * codes::level_offset;
  with_bits_of(plane.code, [&]<uint32_t Bits>() {
    unpack_plane<V, Bits>(plane, shape, tile, [](I levels, auto...) { return levels; });
  });
  if (fine == nullptr) return;
  with_bits_of(fine->code, [&]<uint32_t Bits>() {
    unpack_plane<V, Bits>(*fine, shape, tile, [](I levels, const uint8_t* coarse, size_t count) {
      return merge_levels<V>(V::load_ints(coarse, count), levels);
    });
  });
}

// A register block: the tokens of a step, by V::tile_vectors vectors of outputs.
template <class V>
using TileTotals = typename V::I[token_step][V::tile_vectors];

template <class V, class Step>
HOTROW_INLINE void for_each_total(Step step) {
  HOTROW_UNROLL
  for (size_t t = 0; t < token_step; ++t) {
    HOTROW_UNROLL
    for (size_t v = 0; v < V::tile_vectors; ++v) step(t, v);
  }
}

template <class V>
HOTROW_INLINE void add_quads(const WeightTile& tile, size_t quad, size_t end, size_t output,
                             const CoefficientBlock* blocks, TileTotals<V>& totals) {
  constexpr uint32_t level_bits = 7;
  do {
    typename V::I levels[V::tile_vectors];
    HOTROW_UNROLL
    for (size_t v = 0; v < V::tile_vectors; ++v)
      levels[v] = V::load_ints(tile.values[quad][output + v * V::lanes], V::lanes);
    for_each_total<V>([&](size_t t, size_t v) __attribute__((always_inline)) {
      totals[t][v] =
          V::template add_to_run<level_bits>(totals[t][v], levels[v], broadcast_quad<V>(blocks[t].values + 4 * quad));
    });
  } while (++quad < end);
}

template <class V>
HOTROW_INLINE void add_scaled_totals(const TileTotals<V>& totals, const CoefficientBlock* blocks, float* sums) {
  for_each_total<V>([&](size_t t, size_t v) __attribute__((always_inline)) {
    float* sum = sums + t * codes::tile + v * V::lanes;
    V::store(sum, V::fma(V::to_floats(totals[t][v]), V::broadcast(blocks[t].scale), V::load(sum)));
  });
}

template <class V>
requires V::vnni void multiply_tile(const WeightTile& tile, TileShape shape, const CoefficientBlock* blocks,
                                    float* sums) {
  for (size_t output = 0; output < shape.outputs; output += V::tile_vectors * V::lanes) {
    TileTotals<V> totals;
    for_each_total<V>([&](size_t t, size_t v) { totals[t][v] = V::broadcast_int(blocks[t].offset); });
    add_quads<V>(tile, 0, (shape.rows + 3) / 4, output, blocks, totals);
    add_scaled_totals<V>(totals, blocks, sums + output);
  }
}

// It gives the same sums as VNNI does, whatever the length of the runs.
template <class V>
requires(!V::vnni) void multiply_tile(const WeightTile& tile, TileShape shape, const CoefficientBlock* blocks,
                                      float* sums) {
  size_t run = longest_run;
  for (size_t t = 0; t < token_step; ++t) {
    if (blocks[t].safe_run > 0) run = smaller(run, blocks[t].safe_run);  // a step's spare tokens may have none
  }
  int32_t starts[token_step][block_rows / 4];  // of each quad's run. They cancel the levels' offset
  for (size_t t = 0; t < token_step; ++t) {
    HOTROW_UNROLL
    for (size_t quad = 0; quad < block_rows / 4; quad += V::lanes) {
      const auto values = V::load_ints(blocks[t].values + 4 * quad, V::lanes);
      const auto sums_of_values = V::run_sums(values, run);
      V::store_ints(&starts[t][quad], V::multiply_words(sums_of_values, V::broadcast_word(-tile.level_offset)),
                    V::lanes);
    }
  }
  const size_t quads = (shape.rows + 3) / 4;
  for (size_t output = 0; output < shape.outputs; output += V::tile_vectors * V::lanes) {
    TileTotals<V> totals;
    for_each_total<V>([&](size_t t, size_t v) { totals[t][v] = V::broadcast_int(0); });
    for (size_t quad = 0; quad < quads; quad += run) {
      asm("" : "+m"(totals));  // they stay in memory, since the runs take every register
      TileTotals<V> runs;
      for_each_total<V>([&](size_t t, size_t v) { runs[t][v] = V::broadcast_int(starts[t][quad]); });
      add_quads<V>(tile, quad, smaller(quads, quad + run), output, blocks, runs);
      for_each_total<V>([&](size_t t, size_t v) { totals[t][v] = V::add_run(totals[t][v], runs[t][v]); });
    }
    add_scaled_totals<V>(totals, blocks, sums + output);
  }
}

}  // namespace
}  // namespace hotrow::cpu
