#pragma once

#include <span>

#include "runtime/base/token.h"

namespace hotrow {

enum class Reading {
  selected,   // each token reads the rows that its predictor picks: decoding, and scoring decode in batches
  every_row,  // prefill: rows are shared by so many tokens that choosing among them gains nothing
};

struct Batch {
  std::span<const Token> tokens;
  size_t position = 0;  // of the first token; the others follow it
  Reading reading = Reading::selected;
  std::span<float> logits;  // [n, vocabulary], for the last n tokens; may be empty
  size_t sequence = 0;
  // If not empty, each token's own place instead, in any mix of sequences. The tokens of one sequence are in order.
  std::span<const Place> places;
  // For prefill: a token's result must not depend on where its prompt was cut into batches. Slows stored experts.
  bool batch_invariant = false;

  Place place(size_t token) const {
    if (!places.empty()) return places[token];
    return {static_cast<uint32_t>(sequence), static_cast<uint32_t>(position + token)};
  }
};

}  // namespace hotrow
