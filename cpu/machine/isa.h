#pragma once

#include <string_view>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace hotrow::cpu {

// The kernel tables that this CPU can run, fastest first.
std::vector<const Kernels*> supported_kernels();

// `isa` is "auto" or a table's name. One that this CPU lacks is an Error.
const Kernels& choose_kernels(std::string_view isa);

}  // namespace hotrow::cpu
