#pragma once

// Opens a GPU for a test: the stand-in or a real one, whichever libcuda.so.1 is.

#include <functional>
#include <memory>

#include "gpu/driver/error.h"
#include "gpu/probe/probe.h"
#include "tests/standin/control.h"

namespace hotrow::test {

// The stand-in has the kernels compiled in, so in a build without nvcc a fatbin's first word is enough for it.
inline gpu::ProbeOptions probe_options() {
  static constexpr uint32_t fatbin_magic = 0xba55ed50;
  gpu::ProbeOptions options;
  if (options.device_code.fatbin == nullptr && standin::find_control() != nullptr) {
    options.device_code = {.fatbin = &fatbin_magic, .targets = "the stand-in's kernels", .toolkit_version = 13000};
  }
  return options;
}

// Resets the stand-in first, so nothing from an earlier context may be alive. A real driver ignores `settings`.
inline std::unique_ptr<gpu::Context> open_gpu(const standin::Settings& settings = {}) {
  if (standin::Control* control = standin::find_control()) control->reset(settings);
  gpu::ProbeResult result = gpu::probe(probe_options());
  if (result.diagnosis) {
    throw Error(result.diagnosis->problem + ": " + result.diagnosis->evidence.front(), result.diagnosis->fix);
  }
  return std::move(result.context);
}

// The code of the DriverError that `action` throws, or 0.
inline int driver_code_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const gpu::DriverError& error) {
    return error.code();
  }
  return gpu::code::success;
}

}  // namespace hotrow::test
