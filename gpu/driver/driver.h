#pragma once

#include <string>

#include "gpu/driver/api.h"

namespace hotrow::gpu {

// The driver library. It is never unloaded, because its threads outlive every context.
struct Driver : cuda::Calls {
  // Throws an Error with the loader's message if there is no such library.
  explicit Driver(const std::string& library);

  std::string path;            // with links resolved, so a real driver's ends in its version
  std::string missing_symbol;  // the first call that is null, if the driver is too old to have them all
};

}  // namespace hotrow::gpu
