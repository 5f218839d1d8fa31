#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/function_ref.h"
#include "runtime/base/reporter.h"

namespace hotrow::app {

// Whether the command's own flag of that spelling takes a value. Nothing if it has no such flag.
using OwnFlag = FunctionRef<std::optional<bool>(std::string_view spelling)>;

// Rewrites llama.cpp's flags as the command's own. One that hotrow has no need of is left out, with a note; one that it
// cannot honour is a UsageError.
std::vector<std::string> translate_llama_flags(std::span<const char* const> arguments, OwnFlag own, Reporter& reporter);

}  // namespace hotrow::app
