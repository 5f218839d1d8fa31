#include "runtime/weights/row_codec.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "runtime/base/units.h"
#include "runtime/weights/trellis.h"

namespace hotrow {
namespace {

// For a unit Gaussian: the step that minimises squared error, and the factor by which rounding then shrinks a row.
constexpr float gaussian_step = 0.10148F;
constexpr float shrinkage = 0.9935F;

int code_at(const uint8_t* row, size_t nibble) { return (row[nibble / 2] >> (nibble % 2 * 4)) & 15; }

// Within a piece.
constexpr size_t nibble_at_place(size_t place) { return 2 * (place / 2 % 4 * 4 + place / 8) + place % 2; }

// Codes up to rings_at_once pieces. The targets are `gain` times `levels`, which are in the order of their nibbles.
// The levels found are subtracted from them.
void encode_pieces(codes::Plane plane, float gain, std::span<float> levels, uint8_t* bytes) {
  const size_t rings = levels.size() / ring_size;
  Rings<float> targets{};  // every other ring is negated, so that the search's way of breaking ties leaves no bias
  for (size_t ring = 0; ring < rings; ++ring) {
#pragma GCC unroll 32
    for (size_t place = 0; place < ring_size; ++place)
      targets[place][ring] = levels[ring * ring_size + nibble_at_place(place)] * (ring % 2 == 0 ? gain : -gain);
  }
  const Rings<int16_t> found = search_rings(plane, targets);
  for (size_t ring = 0; ring < rings; ++ring) {
    const int mirror = ring % 2 == 0 ? 0 : 15;
#pragma GCC unroll 32
    for (size_t place = 0; place < ring_size; ++place) {
      const size_t nibble = ring * ring_size + nibble_at_place(place);
      const int code = found[place][ring] ^ mirror, earlier = found[(place + ring_size - 1) % ring_size][ring] ^ mirror;
      levels[nibble] -= static_cast<float>(codes::bases[plane][code] + earlier);
      if (place % 2 != 0) bytes[nibble / 2] = static_cast<uint8_t>(code << 4 | earlier);
    }
  }
}

}  // namespace

size_t padded_length(size_t weights) { return round_up(weights, codes::unit); }

size_t nibble_of(RowLayout layout, size_t length, size_t weight) {
  if (layout == RowLayout::halves) return weight < length / 2 ? 2 * weight : 2 * weight - length + 1;
  // A tile is 4 lanes of 16 bytes (half a tile, 2), and yields 8 vectors. Vector 2q+h takes nibble h of the
  // bytes 4q..4q+3 of each lane.
  const size_t start = weight / codes::tile * codes::tile, within = weight - start;
  const int vector_bits = length - start >= codes::tile ? 4 : 3;
  const size_t vector = within >> vector_bits, lane = (within - (vector << vector_bits)) / 4;
  return start + 2 * (16 * lane + 4 * (vector / 2) + within % 4) + vector % 2;
}

size_t nibble_before(size_t nibble) {
  if (nibble % 2 != 0) return nibble - 1;
  const size_t byte = nibble / 2 % codes::piece;
  return nibble - 2 * byte + 2 * (byte >= 4 ? byte - 4 : 12 + (byte + 3) % 4) + 1;
}

int level_at(codes::Plane plane, const uint8_t* row, size_t nibble) {
  return codes::bases[plane][code_at(row, nibble)] + code_at(row, nibble_before(nibble));
}

BFloat encode_row(std::span<const float> row, RowLayout layout, uint8_t* coarse, uint8_t* fine) {
  const size_t length = row.size();
  float energy = 0;
#pragma omp simd reduction(+ : energy)
  for (size_t i = 0; i < length; ++i) energy += row[i] * row[i];
  const BFloat scale = to_bfloat(std::sqrt(energy / length) * gaussian_step / shrinkage);
  const float inverse = std::isnormal(to_float(scale)) ? 1 / to_float(scale) : 0;

  std::vector<float> levels(length);
  for (size_t first = 0; first < length; first += 4) {  // both layouts keep runs of 4 weights in adjacent bytes
    const size_t nibble = nibble_of(layout, length, first);
    for (size_t i = 0; i < 4; ++i) levels[nibble + 2 * i] = row[first + i] * inverse;
  }
  constexpr size_t batch = rings_at_once * ring_size;
  for (size_t first = 0; first < length; first += batch) {
    const std::span part = std::span(levels).subspan(first, std::min(batch, length - first));
    encode_pieces(codes::coarse, 1 / shrinkage, part, coarse + first / 2);
    encode_pieces(codes::fine, 1 / codes::fine_scale, part, fine + first / 2);
  }
  return scale;
}

}  // namespace hotrow
