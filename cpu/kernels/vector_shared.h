#pragma once

#include "cpu/kernels/vector_packed.h"

// The gathered sum for a few tokens, which share the reading, interleaving and looking up of each row.
namespace hotrow::cpu {
namespace {

template <class V>
size_t select_shared_rows(const float* coefficients, size_t size, const RowFilter* filters, uint32_t first_row,
                          SharedRowList& shared) {
  const SharedRowList local = shared;  // which the stores cannot alias
  size_t end = local.list.count, passed = 0;
  for_each_vector<V>(size, [&](size_t first, size_t count) {
    typename V::F kept[max_shared_uses];
    uint32_t any = 0;
    for (size_t use = 0; use < local.uses; ++use) {
      const auto values = V::load(coefficients + use * local.stride + first, count);
      const uint32_t mask = V::not_below(V::abs(values), V::broadcast(filters[use].threshold)) & ((1U << count) - 1);
      kept[use] = V::keep(mask, values * V::broadcast(filters[use].gain));
      passed += static_cast<size_t>(__builtin_popcount(mask));
      any |= mask;
    }
    for (size_t use = 0; use < local.uses; ++use) {
      V::compress(any, first_row + static_cast<uint32_t>(first), kept[use], local.list.rows + end,
                  local.list.coefficients + use * local.stride + end);
    }
    end += static_cast<size_t>(__builtin_popcount(any));
  });
  shared.list.count = end;
  return passed;
}

// A group's rows, at one tile of outputs. Each 32-bit lane has four rows' levels for one output.
template <class V>
struct LevelTile {
  typename V::I of[max_shared_group / 4][codes::tile / V::lanes];
};

// Fetches the next group at the pace of the work on this one, but row after row, which memory serves far faster than
// columns. On Zen 5, a hint for the second cache alone can halve the speed.
struct RowPrefetcher {
  const uint8_t* const* row;
  const uint8_t* const* end;
  size_t row_bytes;
  size_t byte = 0;

  template <size_t Lines>
  HOTROW_INLINE void fetch() {
    if (row == end) return;
    HOTROW_UNROLL
    for (size_t line = 0; line < Lines; ++line) __builtin_prefetch(*row + byte + 64 * line);
    byte += 64 * Lines;
    if (byte < row_bytes) return;
    byte = 0;
    ++row;
  }
};

// One use's coefficients for a group.
template <class V>
struct GroupCoefficients {
  typename V::I start;  // of a run of sums. It cancels codes::level_offset
  int8_t values[max_shared_group];
  float scale;
};

// Without VNNI, a run has two sums of 16 bits for each output: of the first two rows in every four, and of the others.
// They wrap, so only the final ones must fit. Those of 16 rows always do, and those of a whole group nearly always.
constexpr size_t safe_run_rows = 16;
static_assert(safe_run_rows / 2 * 127 * codes::greatest_level <= INT16_MAX);

// Sets the start for `count` values, and returns whether their sums are sure to fit.
template <class V>
HOTROW_INLINE bool start_run(GroupCoefficients<V>& use, size_t count) {
  int sums[2] = {}, sizes[2] = {};
  for (size_t r = 0; r < count; r += 4) {
    HOTROW_UNROLL
    for (size_t i = 0; i < 4; ++i) {
      sums[i / 2] += use.values[r + i];
      sizes[i / 2] += __builtin_abs(use.values[r + i]);
    }
  }
  const auto first = static_cast<uint32_t>(-codes::level_offset * sums[0]),
             second = static_cast<uint32_t>(-codes::level_offset * sums[1]);
  use.start = V::broadcast_int(static_cast<int32_t>(V::vnni ? first + second : (first & 0xFFFF) | second << 16));
  constexpr int most = INT16_MAX / codes::greatest_level;
  return V::vnni || (sizes[0] <= most && sizes[1] <= most);
}

// `outputs` are a whole tile, or the half that ends a row.
template <class V, uint32_t Bits, size_t Outputs>
HOTROW_INLINE void decode_tile(const LevelTables<V, Bits>& tables, const uint8_t* const* rows, size_t count,
                               size_t first_ring, RowPrefetcher& later, LevelTile<V>& tile) {
  for (size_t r = 0; r < count; r += 4) {
    later.fetch<2>();
    for_each_ring_vector<V>(
        Outputs, [&](size_t ring, size_t output, size_t run) __attribute__((always_inline)) {
          const size_t lanes = smaller(run, V::lanes);
          const Quads<V> quads = load_quads<V, Bits>([&](size_t i) { return rows[r + i]; }, first_ring + ring, lanes);
          HOTROW_UNROLL
          for (uint32_t i = 0; i < 8; ++i)
            V::store_ints(reinterpret_cast<int32_t*>(tile.of[r / 4]) + output + i * run, tables.levels(quads, i),
                          lanes);
        });
  }
}

// sums[Uses, outputs] += the tile's first `count` rows times each use's coefficients.
template <class V, size_t Uses>
[[gnu::noinline]] void add_tile(const LevelTile<V>& tile, size_t count, size_t outputs,
                                const GroupCoefficients<V>* uses, float* sums, size_t sum_stride,
                                RowPrefetcher& given) {
  using I = typename V::I;
  constexpr uint32_t level_bits = 6;
  constexpr size_t vectors = 4 * Uses <= V::registers / 2 ? 4 : 2;
  RowPrefetcher later = given;
  for (size_t first = 0; first < outputs / V::lanes; first += vectors) {
    later.fetch<vectors * V::lanes / 8>();
    I totals[Uses][vectors];
    HOTROW_UNROLL
    for (size_t use = 0; use < Uses; ++use) {
      HOTROW_UNROLL
      for (I& total : totals[use]) total = uses[use].start;
    }
    HOTROW_UNROLL
    for (size_t r = 0; r < max_shared_group; r += 4) {
      if (r % pass_rows == 0 && r > 0 && r >= count) break;
      HOTROW_UNROLL
      for (size_t use = 0; use < Uses; ++use) {
        const I weights = broadcast_quad<V>(uses[use].values + r);
        HOTROW_UNROLL
        for (size_t v = 0; v < vectors; ++v)
          totals[use][v] = V::template add_to_run<level_bits>(totals[use][v], tile.of[r / 4][first + v], weights);
      }
    }
    HOTROW_UNROLL
    for (size_t use = 0; use < Uses; ++use) {
      const auto scale = V::broadcast(uses[use].scale);
      HOTROW_UNROLL
      for (size_t v = 0; v < vectors; ++v) {
        float* sum = sums + use * sum_stride + (first + v) * V::lanes;
        V::store(sum, V::fma(V::to_floats(V::template end_run<level_bits>(totals[use][v])), scale, V::load(sum)));
      }
    }
  }
  given = later;
}

struct SharedGroup {
  const uint8_t* rows[max_shared_group];
  const uint8_t* later_rows[max_shared_group];
  size_t size;
  codes::Code code;
  size_t outputs;
  size_t sum_stride;
};

// Each tile is decoded once, into the first cache, and then multiplied for four uses at a time.
template <class V, uint32_t Bits>
void add_shared_group(const SharedGroup& group, const GroupCoefficients<V>* blocks, size_t uses, float* sums) {
  const LevelTables<V, Bits> tables(group.code);
  RowPrefetcher later{group.later_rows, group.later_rows + group.size, group.outputs * Bits / 8};
  LevelTile<V> tile;
  for (size_t first = 0; first < group.outputs; first += codes::tile) {
    const size_t outputs = smaller(codes::tile, group.outputs - first), ring = first / codes::ring;
    if (outputs == codes::tile) {
      decode_tile<V, Bits, codes::tile>(tables, group.rows, group.size, ring, later, tile);
    } else {
      decode_tile<V, Bits, codes::tile / 2>(tables, group.rows, group.size, ring, later, tile);
    }
    for (size_t use = 0; use < uses; use += 4) {
      constexpr decltype(&add_tile<V, 1>) adders[] = {add_tile<V, 1>, add_tile<V, 2>, add_tile<V, 3>, add_tile<V, 4>};
      adders[smaller(uses - use, 4) - 1](tile, group.size, outputs, blocks + use, sums + use * group.sum_stride + first,
                                         group.sum_stride, later);
    }
  }
}

template <class V>
void sum_shared_strip(const CodeRuns& runs, const SharedRowList& shared, size_t outputs, float* sums,
                      size_t sum_stride) {
  const RowList& list = shared.list;
  for (size_t use = 0; use < shared.uses; ++use) __builtin_memset(sums + use * sum_stride, 0, outputs * sizeof(float));
  SharedGroup group;
  group.outputs = outputs;
  group.sum_stride = sum_stride;
  GroupCoefficients<V> blocks[max_shared_uses];
  const auto add_rows_from = [&](size_t first, size_t count) {
    group.size = count;
    for (size_t r = 0; r < count; ++r) {
      group.rows[r] = listed_row(runs, list, first + r);
      group.later_rows[r] = listed_row(runs, list, first + count + r);
    }
    with_bits_of(group.code, [&]<uint32_t Bits>() { add_shared_group<V, Bits>(group, blocks, shared.uses, sums); });
  };
  size_t first = 0, size = 0;
  for (const codes::Code code : codes::all) {
    group.code = code;
    for (const size_t start = first; first < list.ends[code]; first += size) {
      size = group_after(first - start, list.ends[code] - first, max_shared_group);
      bool fits = true;
      for (size_t use = 0; use < shared.uses; ++use) {
        blocks[use].scale = quantize_first<V, max_shared_group>(list.coefficients + use * shared.stride + first, size,
                                                                blocks[use].values)
                                .scale;
        fits &= start_run(blocks[use], size);
      }
      if (fits) {
        add_rows_from(first, size);
        continue;
      }
      for (size_t done = 0; done < size; done += safe_run_rows) {
        const size_t count = smaller(safe_run_rows, size - done);
        for (size_t use = 0; use < shared.uses; ++use) {
          __builtin_memmove(blocks[use].values, blocks[use].values + done, count);
          start_run(blocks[use], count);
        }
        add_rows_from(first + done, count);
      }
    }
  }
}

// Two groups of a strip's rows and its sums fit the second cache.
template <class V>
void sum_shared_rows(const CodeRuns& runs, const SharedRowList& shared, size_t outputs, float* sums,
                     size_t sum_stride) {
  constexpr size_t most_outputs = 4096;
  const size_t strips = (outputs + most_outputs - 1) / most_outputs;
  const size_t width = (outputs + strips * codes::tile - 1) / (strips * codes::tile) * codes::tile;
  for (size_t first = 0; first < outputs; first += width) {
    CodeRuns strip = runs;
    for (const codes::Code code : codes::all) {
      if (strip.of[code].codes != nullptr) strip.of[code].codes += first / 8 * codes::bits_of(code);
    }
    sum_shared_strip<V>(strip, shared, smaller(width, outputs - first), sums + first, sum_stride);
  }
}

}  // namespace
}  // namespace hotrow::cpu
