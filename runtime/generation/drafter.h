#pragma once

#include <span>

#include "runtime/base/token.h"

namespace hotrow {

struct DraftToken {
  Token token;
  float chance;  // estimated: that the model samples it, if it sampled the draft tokens before it
};

// Predicts how one answer goes on, at less cost than the model.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // Writes the tokens that may follow `history` to the front of `draft`, and returns how many. `history` is the prompt
  // and the answer so far, so it extends that of the last call.
  virtual size_t propose(std::span<const Token> history, std::span<DraftToken> draft) = 0;
};

}  // namespace hotrow
