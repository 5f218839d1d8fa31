#include "runtime/weights/row_codec.h"

#include "runtime/base/units.h"

namespace hotrow {

size_t padded_length(size_t weights) { return round_up(weights, codes::unit); }

size_t place_of(RowLayout layout, size_t length, size_t weight) {
  const size_t in_ring = weight % 4 * codes::chain;
  if (layout == RowLayout::halves) {
    const size_t half = weight < length / 2 ? 0 : 1, within = weight - half * length / 2;
    return within / 16 * codes::ring + in_ring + within % 16 / 4 * 2 + half;
  }
  // A tile is 4 rings (half a tile, 2), and yields 8 vectors. Vector i has weight i of every chain.
  const size_t start = weight / codes::tile * codes::tile, within = weight - start;
  const int vector_bits = length - start >= codes::tile ? 4 : 3;
  const size_t vector = within >> vector_bits, ring = (within - (vector << vector_bits)) / 4;
  return start + ring * codes::ring + in_ring + vector;
}

int level_at(codes::Code code, const uint8_t* row, size_t place) {
  const uint32_t bits = codes::bits_of(code), steps = 8 * bits, within = place % codes::ring;
  const uint8_t* ring = row + place / codes::ring * steps / 2;
  const auto nibble_at = [&](size_t step) {
    const size_t nibble = nibble_of(bits, step);
    return ring[nibble / 2] >> (nibble % 2 * 4) & 15;
  };
  const uint32_t step = codes::step_of(bits, within), table = codes::table_of(bits, within);
  const codes::Codebook& codebook = codes::codebooks[code];
  return codebook.own[table][nibble_at(step)] + codebook.before[table][nibble_at((step > 0 ? step : steps) - 1)];
}

}  // namespace hotrow
