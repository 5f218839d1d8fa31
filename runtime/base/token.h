#pragma once

#include <cstdint>

namespace hotrow {

using Token = int32_t;

// Where a token stands: in which of a KvCache's sequences, and where in that.
struct Place {
  uint32_t sequence = 0;
  uint32_t position = 0;
};

}  // namespace hotrow
