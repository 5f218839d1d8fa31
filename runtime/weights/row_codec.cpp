#include "runtime/weights/row_codec.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/base/units.h"
#include "runtime/weights/codes.h"

namespace hotrow {
namespace {

// For a unit Gaussian: the step that minimises squared error, and the factor by which rounding then shrinks a row.
constexpr float gaussian_step = 0.050010F;
constexpr float shrinkage = 0.990707F;

// The levels are integers, so the edges between them fall on halves: one table entry for each half step is exact.
constexpr int table_reach = 128;
constexpr auto nearest_codes = [] {
  std::array<std::array<uint8_t, 2 * table_reach>, 2> tables{};
  for (const codes::Plane plane : {codes::coarse, codes::fine}) {
    uint8_t code = 0;
    for (int i = 0; i < 2 * table_reach; ++i) {
      if (code < 15 && i - table_reach >= codes::levels[plane][code] + codes::levels[plane][code + 1]) ++code;
      tables[plane][i] = code;
    }
  }
  return tables;
}();

uint8_t nearest_code(codes::Plane plane, float steps) {
  return nearest_codes[plane][static_cast<int>(std::clamp(2 * steps + table_reach, 0.F, 2.F * table_reach - 1))];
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

uint8_t code_at(const uint8_t* row, size_t nibble) { return (row[nibble / 2] >> (nibble % 2 * 4)) & 15; }

BFloat encode_row(std::span<const float> row, RowLayout layout, uint8_t* coarse, uint8_t* fine) {
  const size_t length = row.size();
  float energy = 0;
#pragma omp simd reduction(+ : energy)
  for (size_t i = 0; i < length; ++i) energy += row[i] * row[i];
  const BFloat scale = to_bfloat(std::sqrt(energy / length) * gaussian_step / shrinkage);
  const float inverse = std::isnormal(to_float(scale)) ? 1 / to_float(scale) : 0;

  std::fill_n(coarse, length / 2, 0);
  std::fill_n(fine, length / 2, 0);
  for (size_t first = 0; first < length; first += 4) {  // both layouts keep runs of 4 weights in adjacent bytes
    const size_t nibble = nibble_of(layout, length, first), shift = nibble % 2 * 4;
    for (size_t i = 0; i < 4; ++i) {
      const float steps = row[first + i] * inverse;
      const uint8_t code = nearest_code(codes::coarse, steps * (1 / shrinkage));
      const float missed = steps - codes::levels[codes::coarse][code];
      coarse[nibble / 2 + i] |= code << shift;
      fine[nibble / 2 + i] |= nearest_code(codes::fine, missed * (1 / codes::fine_scale)) << shift;
    }
  }
  return scale;
}

}  // namespace hotrow
