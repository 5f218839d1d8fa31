#pragma once

#include <optional>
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

  // The token that may follow `text`: the prompt, the answer so far, and the `drafted` tokens that it has just
  // proposed. A draft starts with none, after a longer answer than the last one did.
  virtual std::optional<DraftToken> propose(std::span<const Token> text, size_t drafted) = 0;
  // Of each proposal, in passes of one token.
  virtual float cost() const { return 0; }
  // In the same unit: of taking in what it has missed of a text of this size, which its next proposal would do first.
  virtual float catch_up_cost(size_t /*text_size*/) const { return 0; }
  // What to expect of a proposal, before paying for it.
  virtual float usual_chance() const { return 1; }
  // In place of a draft that was not worth starting.
  virtual void skip() {}
};

}  // namespace hotrow
