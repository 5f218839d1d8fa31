#pragma once

#include <memory>
#include <optional>
#include <string>

#include "gpu/driver/context.h"
#include "gpu/probe/diagnosis.h"

namespace hotrow::gpu {

struct ProbeOptions {
  size_t needed_bytes = 0;               // less free GPU memory than this is a failure
  Path root = "/";                       // where proc/, sys/ and dev/ are
  std::string library = "libcuda.so.1";  // never libcuda.so, which may be the toolkit's stub
  DeviceCode device_code = embedded_device_code();
  LaunchOptions launch;
};

// Either the context or the diagnosis is set.
struct ProbeResult {
  std::unique_ptr<Context> context;
  size_t free_bytes = 0;  // with the context and the kernels loaded
  std::optional<Diagnosis> diagnosis;
};

// Gives a GPU that has just run a kernel correctly, or the reason why there is none.
ProbeResult probe(const ProbeOptions& options = {});

}  // namespace hotrow::gpu
