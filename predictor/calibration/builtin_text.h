#pragma once

#include <span>
#include <string_view>

namespace hotrow {

// Two disjoint sets of eight passages, each passage at least 300 SmolLM2 tokens long. Prose, code, chat and other
// languages alternate, so the first few passages of a set are already a mix.

// What packing takes its constants from.
std::span<const std::string_view> calibration_passages();
// What a packed model is scored on.
std::span<const std::string_view> scoring_passages();

}  // namespace hotrow
