#pragma once

#include <cstdint>

namespace hotrow::gpu {

// Adds the dot product of two int8 vectors to `sum`. One thread takes four elements; blocks are whole warps.
struct ProbeArgs {
  const int8_t* left;   // [4 * words], aligned to 4
  const int8_t* right;  // [4 * words], aligned to 4
  int32_t* sum;
  uint32_t words;
};

}  // namespace hotrow::gpu
