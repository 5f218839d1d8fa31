#pragma once

#include "runtime/weights/codes.h"

// Where a packed row holds each weight, and its level. The kernels do the same many weights at a time.
namespace hotrow {

enum class RowLayout {
  // For sums of scaled rows. Interleaving four rows in vector registers leaves the outputs in their natural order.
  tiled,
  // For dot products. A ring holds 16 weights from the row's first half, and as many from its second.
  halves,
};

size_t padded_length(size_t weights);

// The place of `weight` in a row of `length` (padded) weights. Places count along the chains of each ring in turn.
size_t place_of(RowLayout layout, size_t length, size_t weight);
// Where a row's step lies. Steps count as places do, and nibble 2j is the low half of byte j.
HOTROW_SHARED constexpr size_t nibble_of(uint32_t bits, size_t step) {
  const size_t chain = step / (2 * bits), within = step % (2 * bits);
  return 2 * (chain / 4 * 4 * bits + within / 2 * 4 + chain % 4) + within % 2;
}
int level_at(codes::Code code, const uint8_t* row, size_t place);

}  // namespace hotrow
