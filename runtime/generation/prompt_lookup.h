#pragma once

#include <array>

#include "runtime/base/buffer.h"
#include "runtime/generation/drafter.h"

namespace hotrow {

// Drafts from an earlier place that ended in the same tokens, and learns how often that is right. Each token takes
// constant work, and only the constructor allocates.
class PromptLookup final : public Drafter {
 public:
  // It learns from the tokens after the prompt, whether or not it was asked to draft them.
  explicit PromptLookup(size_t prompt_size);

  std::optional<DraftToken> propose(std::span<const Token> text, size_t drafted) override;

 private:
  struct Match {
    size_t end = 0;  // text[end - length, end) equals the end of the text
    size_t length = 0;
  };

  void index_last_token(std::span<const Token> text);

  size_t prompt_size_;
  size_t indexed_ = 0;            // tokens of the history
  Buffer<uint32_t> latest_ends_;  // by the hash of an n-gram; a later one overwrites an earlier one
  Match match_;
  // Running means for matches of 3, 4 to 7, 8 to 15, 16 to 31, and more tokens. They start low for the short ones,
  // which ordinary prose is full of.
  std::array<float, 5> hit_rates_{0.35F, 0.5F, 0.75F, 0.85F, 0.92F};
};

}  // namespace hotrow
