#pragma once

#include <span>

#include "runtime/base/token.h"

namespace hotrow {

// The tokens that a sampler ranks highest. If `needed` of them are allowed, it will look at no others.
struct Shortlist {
  std::span<const Token> tokens;
  size_t needed = 1;
};

}  // namespace hotrow
