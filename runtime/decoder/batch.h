#pragma once

#include <algorithm>
#include <span>

#include "runtime/base/token.h"
#include "runtime/base/units.h"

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
  bool drafter_waits = false;  // in prefill: it takes the tokens only once it is asked for a draft
  // [n, hidden_floats], for the last n tokens: what an MTP head starts from. That is the input of the model's own head,
  // or the residual's streams if it has several.
  std::span<float> hidden;
  size_t hidden_floats = 0;
  // For such a head: that of the token before each. An assistant's row starts with the token's embedding.
  std::span<const float> earlier_hidden;

  size_t hidden_tokens() const { return hidden.empty() ? 0 : hidden.size() / hidden_floats; }
  Place place(size_t token) const {
    if (!places.empty()) return places[token];
    return {static_cast<uint32_t>(sequence), static_cast<uint32_t>(position + token)};
  }

  // Parts are equal, since a short last one would read all the weights for a few tokens.
  static size_t first_part(size_t tokens, size_t most) { return divide_up(tokens, divide_up(tokens, most)); }

  // Calls `run` with parts of at most `most` tokens, in order.
  template <class Run>
  void for_each_part(size_t most, size_t vocabulary, Run run) const {
    for (Batch rest = *this; !rest.tokens.empty();) {
      const size_t count = first_part(rest.tokens.size(), most);
      const size_t later_logits = std::min(rest.logits.size(), (rest.tokens.size() - count) * vocabulary);
      const size_t later_hidden = std::min(rest.hidden.size(), (rest.tokens.size() - count) * hidden_floats);
      Batch part = rest;
      part.tokens = rest.tokens.first(count);
      part.logits = rest.logits.first(rest.logits.size() - later_logits);
      part.places = rest.places.first(places.empty() ? 0 : count);
      part.hidden = rest.hidden.first(rest.hidden.size() - later_hidden);
      part.earlier_hidden = rest.earlier_hidden.first(earlier_hidden.size() / tokens.size() * count);
      run(part);
      rest.hidden = rest.hidden.last(later_hidden);
      rest.earlier_hidden = rest.earlier_hidden.subspan(part.earlier_hidden.size());
      rest.tokens = rest.tokens.subspan(count);
      rest.position += count;
      rest.logits = rest.logits.last(later_logits);
      rest.places = rest.places.subspan(part.places.size());
    }
  }
};

}  // namespace hotrow
