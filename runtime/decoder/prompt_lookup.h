#pragma once

#include <array>
#include <span>

#include "runtime/base/buffer.h"
#include "runtime/base/token.h"

namespace hotrow {

// Guesses how a text goes on from an earlier place that ended in the same tokens, and learns how often that is right.
// Each token takes constant work, and only the constructor allocates.
class PromptLookup {
 public:
  // The text may grow to `capacity` tokens, the prompt included.
  PromptLookup(std::span<const Token> prompt, size_t capacity);

  // Adds a token of the answer. It also tells whether guess(0) was right, so learning costs no pass of the model.
  void append(Token token);

  // The estimated chance that guess(ahead) is right if those before it are. 0 if there is no match.
  float chance(size_t ahead) const;
  // The token `ahead` places after the next one. It needs a match.
  Token guess(size_t ahead) const;

 private:
  struct Match {
    size_t end = 0;  // text_[end - length, end) equals the end of the text
    size_t length = 0;
  };

  void index(Token token);
  Match match_at(size_t end) const;

  Buffer<Token> text_;
  size_t size_ = 0;
  Buffer<uint32_t> latest_ends_;  // by the hash of an n-gram; a later one overwrites an earlier one
  Match match_;
  // Running means for matches of 3, 4 to 7, 8 to 15, 16 to 31, and more tokens. They start low for the short ones,
  // which ordinary prose is full of.
  std::array<float, 5> hit_rates_{0.35F, 0.5F, 0.75F, 0.85F, 0.92F};
};

}  // namespace hotrow
