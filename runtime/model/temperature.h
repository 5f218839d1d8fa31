#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/base/shared.h"

namespace hotrow {

// Attention temperature: queries grow a little with each `period` of positions, so that long contexts stay sharp.
struct QueryTemperature {
  float beta = 0;  // 0 for none
  uint32_t period = 1;

  bool operator==(const QueryTemperature&) const = default;

  // What the query at that position is multiplied by.
  HOTROW_SHARED float at(uint32_t position) const {
    const uint32_t periods = position / period;
    return beta == 0 ? 1 : 1 + beta * logf(1 + static_cast<float>(periods));
  }
};

}  // namespace hotrow
