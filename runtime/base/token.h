#pragma once

#include <cstdint>

namespace hotrow {

using Token = int32_t;

}  // namespace hotrow
