#pragma once

#include <cstdint>

namespace hotrow::gpu {

// The argument of every kernel in test_kernels.cu. Only the stand-in has these kernels.
struct TestArgs {
  const uint32_t* input;
  uint32_t* output;
  uint32_t count;
};

}  // namespace hotrow::gpu
