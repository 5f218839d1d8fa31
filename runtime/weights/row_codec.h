#pragma once

#include <span>

#include "runtime/weights/codes.h"
#include "runtime/weights/scalar.h"

namespace hotrow {

enum class RowLayout {
  // For sums of scaled rows. Interleaving four rows in vector registers leaves the outputs in their natural order.
  tiled,
  // For dot products. Byte j holds weight j in its low nibble and weight j + length/2 in its high one.
  halves,
};

size_t padded_length(size_t weights);

// Which nibble of a row of `length` (padded) weights holds `weight`. Nibble 2j is the low half of byte j.
size_t nibble_of(RowLayout layout, size_t length, size_t weight);
// The nibble whose code adds to this one's level. In a piece's ring, each byte's low nibble comes before its high one,
// and the bytes come in the order 0, 4, 8, 12, 1, 5 and so on: that of the vectors which interleaving yields.
size_t nibble_before(size_t nibble);
int level_at(codes::Plane plane, const uint8_t* row, size_t nibble);

// Codes a rotated row as two planes of row.size()/2 bytes. Returns the scale: a weight is close to
// scale * (coarse level + fine_scale * fine level), and the coarse term alone is unbiased.
BFloat encode_row(std::span<const float> row, RowLayout layout, uint8_t* coarse, uint8_t* fine);

}  // namespace hotrow
