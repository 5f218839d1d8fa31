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

struct SharedGroup {
  const uint8_t* rows[max_shared_group];
  const uint8_t* later_rows[2 * max_shared_group];  // a half tile's steps run ahead, by up to as much again
  size_t size;
  codes::Code code;
  size_t outputs;
  size_t sum_stride;
};

// A vector of rings from each of four rows yields four pairs of vectors of outputs. There are too few registers for the
// totals of all of them, so each pass down the rows takes only some pairs. The first pass interleaves the rows, and
// leaves their quads on the stack.
template <class V, uint32_t Bits, size_t Uses>
void add_shared_group(const SharedGroup& group, const CoefficientBlock* blocks, float* sums) {
  using I = typename V::I;
  constexpr size_t spare = V::registers - 8, pairs = 8 * Uses < spare ? 4 : 4 * Uses <= spare ? 2 : 1;
  const LevelTables<V, Bits> tables(group.code);
  const size_t size = group.size, sum_stride = group.sum_stride;
  Quads<V> waiting[max_shared_group / 4];
  // The next group is prefetched at the same pace, but row after row, which memory serves far faster than columns.
  constexpr size_t step_bytes = pairs * sizeof(I) * Bits / 4;
  const size_t row_bytes = group.outputs * Bits / 8;
  const uint8_t* const* later_row = group.later_rows;
  size_t later_byte = 0;

  for_each_ring_vector<V>(
      group.outputs, [&](size_t ring, size_t output, size_t run) __attribute__((always_inline)) {
        const size_t count = smaller(run, V::lanes);
        HOTROW_UNROLL
        for (uint32_t first = 0; first < 4; first += pairs) {
          I totals[Uses][2 * pairs];
          HOTROW_UNROLL
          for (size_t use = 0; use < Uses; ++use) {
            HOTROW_UNROLL
            for (I& total : totals[use]) total = V::broadcast_int(blocks[use].offset);
          }
          size_t r = 0;
          do {
            HOTROW_UNROLL
            for (size_t line = 0; line < step_bytes; line += 64) __builtin_prefetch(*later_row + later_byte + line);
            if ((later_byte += step_bytes) >= row_bytes) {
              later_byte -= row_bytes;
              ++later_row;
            }
            Quads<V> loaded;
            if (first == 0) {
              loaded = load_quads<V, Bits>([&](size_t i) { return group.rows[r + i]; }, ring, count);
              HOTROW_UNROLL
              for (size_t q = 0; pairs < 4 && q < Bits; ++q) waiting[r / 4].of[q] = loaded.of[q];
            }
            const Quads<V>& quads = first == 0 ? loaded : waiting[r / 4];
            HOTROW_UNROLL
            for (uint32_t pair = 0; pair < pairs; ++pair) {
              const I even = tables.levels(quads, 2 * (first + pair)),
                      odd = tables.levels(quads, 2 * (first + pair) + 1);
              HOTROW_UNROLL
              for (size_t use = 0; use < Uses; ++use) {
                const I weights = broadcast_quad<V>(blocks[use].values + r);
                totals[use][2 * pair] = V::dot(totals[use][2 * pair], even, weights);
                totals[use][2 * pair + 1] = V::dot(totals[use][2 * pair + 1], odd, weights);
              }
            }
          } while ((r += 4) < size);
          HOTROW_UNROLL
          for (size_t use = 0; use < Uses; ++use) {
            const auto scale = V::broadcast(blocks[use].scale);
            HOTROW_UNROLL
            for (size_t i = 0; i < 2 * pairs; ++i) {
              float* sum = sums + use * sum_stride + output + (2 * first + i) * run;
              V::store(sum, V::fma(V::to_floats(totals[use][i]), scale, V::load(sum, count)), count);
            }
          }
        }
      });
}

template <class V, size_t Most>
HOTROW_INLINE void add_shared_group_for(size_t uses, const SharedGroup& group, const CoefficientBlock* blocks,
                                        float* sums) {
  if constexpr (Most > 1) {
    if (uses < Most) return add_shared_group_for<V, Most - 1>(uses, group, blocks, sums);
  }
  with_bits_of(group.code, [&]<uint32_t Bits>() { add_shared_group<V, Bits, Most>(group, blocks, sums); });
}

template <class V>
void sum_shared_rows(const CodeRuns& runs, const SharedRowList& shared, size_t outputs, float* sums,
                     size_t sum_stride) {
  constexpr size_t most_uses = V::registers / 4;
  const RowList& list = shared.list;
  for (size_t use = 0; use < shared.uses; ++use) __builtin_memset(sums + use * sum_stride, 0, outputs * sizeof(float));
  SharedGroup group;
  group.outputs = outputs;
  group.sum_stride = sum_stride;
  CoefficientBlock blocks[max_shared_uses];
  size_t first = 0;
  for (const codes::Code code : codes::all) {
    group.code = code;
    for (const size_t start = first; first < list.ends[code]; first += group.size) {
      group.size = group_after(first - start, list.ends[code] - first, max_shared_group);
      for (size_t r = 0; r < group.size; ++r) {
        group.rows[r] = listed_row(runs, list, first + r);
        group.later_rows[r] = group.later_rows[group.size + r] = listed_row(runs, list, first + group.size + r);
      }
      for (size_t use = 0; use < shared.uses; ++use) {
        const Quantized scaling = quantize_first<V, max_shared_group>(list.coefficients + use * shared.stride + first,
                                                                      group.size, blocks[use].values);
        blocks[use].scale = scaling.scale;
        blocks[use].offset = scaling.offset;
      }
      for (size_t use = 0; use < shared.uses; use += most_uses) {
        add_shared_group_for<V, most_uses>(shared.uses - use, group, blocks + use, sums + use * sum_stride);
      }
    }
  }
}

}  // namespace
}  // namespace hotrow::cpu
