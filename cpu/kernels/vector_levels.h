#pragma once

#include "cpu/kernels/vector_common.h"

// From the codes of packed rows to their levels, in registers.
namespace hotrow::cpu {
namespace {

// Calls action.template operator()<Bits>() with the code's bits.
template <class Action>
HOTROW_INLINE void with_bits_of(codes::Code code, Action action) {
  if (codes::bits_of(code) == 4) return action.template operator()<4>();
  if (codes::bits_of(code) == 3) return action.template operator()<3>();
  action.template operator()<2>();
}

// A vector of rings from each of four rows. Quad q has word q of each ring, and each of its 32-bit lanes has one byte
// from each of the rows.
template <class V>
struct Quads {
  typename V::I of[4];
};

// `count` is the outputs that each vector of levels will have.
template <class V, uint32_t Bits, class RowAt>
HOTROW_INLINE Quads<V> load_quads(RowAt row_at, size_t ring, size_t count) {
  typename V::I rows[4];
  HOTROW_UNROLL
  for (size_t i = 0; i < 4; ++i) rows[i] = V::template load_rings<Bits>(row_at(i) + ring * 4 * Bits, count);
  const auto low01 = V::zip_low_bytes(rows[0], rows[1]), low23 = V::zip_low_bytes(rows[2], rows[3]);
  const auto high01 = V::zip_high_bytes(rows[0], rows[1]), high23 = V::zip_high_bytes(rows[2], rows[3]);
  return {{V::zip_low_pairs(low01, low23), V::zip_high_pairs(low01, low23), V::zip_low_pairs(high01, high23),
           V::zip_high_pairs(high01, high23)}};
}

// Gives levels plus codes::level_offset.
template <class V, uint32_t Bits>
class LevelTables {
  using I = typename V::I;
  static constexpr uint32_t tables = codes::tables_in(Bits);

 public:
  HOTROW_INLINE explicit LevelTables(codes::Code code) {
    HOTROW_UNROLL
    for (uint32_t t = 0; t < tables; ++t) {
      own_[t] = V::add_bytes(V::byte_table(codes::codebooks[code].own[t]), V::broadcast_byte(codes::level_offset));
      before_[t] = V::byte_table(codes::codebooks[code].before[t]);
    }
  }

  // Of weight i of each chain.
  HOTROW_INLINE I levels(uint32_t i, I nibbles, I nibbles_before) const {
    const uint32_t t = codes::table_of(Bits, i);
    return V::add_bytes(V::look_up(own_[t], nibbles),
                        Bits == 4 ? nibbles_before : V::look_up(before_[t], nibbles_before));
  }

  // Vector i of the eight that the quads become. Each 32-bit lane has the four rows' levels for one output.
  HOTROW_INLINE I levels(const Quads<V>& quads, uint32_t i) const {
    const auto at = [&](uint32_t step) __attribute__((always_inline)) {
      return step % 2 == 0 ? V::low_nibbles(quads.of[step / 2]) : V::high_nibbles(quads.of[step / 2]);
    };
    const uint32_t step = codes::step_of(Bits, i);
    return levels(i, at(step), step > 0 ? at(step - 1) : V::turn_words(at(2 * Bits - 1)));
  }

 private:
  I own_[tables];
  I before_[tables];
};

// The i-th of `count`, taken from the two ends in turn.
HOTROW_INLINE size_t from_the_ends(size_t i, size_t count) { return i % 2 == 0 ? i / 2 : count - 1 - i / 2; }

// Calls step(ring, output, run) for each vector's worth of a row's rings, starting at that one. The eight vectors
// that it yields belong at outputs `output + i * run`, and hold the smaller of `run` and V::lanes outputs each.
template <class V, class Step>
HOTROW_INLINE void for_each_ring_vector(size_t outputs, Step step, bool inwards = false) {
  const size_t tiles = outputs / codes::tile, end = tiles * codes::tile;
  for (size_t i = 0; i < tiles; ++i) {
    const size_t first = (inwards ? from_the_ends(i, tiles) : i) * codes::tile;
    for (size_t lane = 0; lane < 16; lane += V::lanes) step(first / codes::ring + lane / 4, first + lane, 16);
  }
  if (end < outputs) step(end / codes::ring, end, 8);
}

// The row of a list's entry, or of its last.
HOTROW_INLINE const uint8_t* listed_row(const CodeRuns& runs, const RowList& list, size_t entry) {
  entry = smaller(entry, list.count - 1);
  size_t code = 0;
  while (entry >= list.ends[code]) ++code;
  return runs.of[code].codes + list.rows[entry] * runs.of[code].row_bytes;
}

}  // namespace
}  // namespace hotrow::cpu
