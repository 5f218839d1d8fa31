#pragma once

#include "runtime/constraint/language.h"

namespace hotrow {

// A counted repeat such as (ab){1,500} is built from copies of its part. This says which copy a state lies in.
struct StateCopy {
  StateId original;  // the same state in the first copy
  // One for each repeat around the state. Of two copies, the one with the lower rank accepts all that the other does.
  std::vector<int32_t> ranks;
};

// The same language with one reading of each text, by the subset construction. Nothing if that takes over `max_steps`.
// `copies` is [state]. A subset keeps only the best copies of a state, so that repeats do not multiply the subsets.
std::optional<Language> determinize(const Language& language, std::span<const StateCopy> copies, size_t max_steps,
                                    GrammarBuilder& budget);

}  // namespace hotrow
