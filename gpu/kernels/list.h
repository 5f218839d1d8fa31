#pragma once

// Every kernel, as X(name, argument struct). Both are in hotrow::gpu. A kernel listed here is resolved at load,
// becomes a member of Context::kernels(), and runs on the stand-in driver.
// clang-format off
#define HOTROW_KERNELS(X) \
  X(probe_dot, ProbeArgs)
// clang-format on
