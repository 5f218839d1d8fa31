#pragma once

#include <span>

#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

struct SamplerOptions;

// "Don't repeat yourself". A token that would continue an earlier run of `length` tokens, which the text ends with
// again, loses multiplier * base^(length - allowed_length).
class DryPenalty {
 public:
  DryPenalty() = default;
  // `most_tokens` is the longest that a text will be.
  DryPenalty(const SamplerOptions& options, const Tokenizer& tokenizer, size_t vocabulary, size_t most_tokens);

  void apply(std::span<const Token> text, std::span<float> scores);

 private:
  void match_ends(std::span<const Token> text);

  float multiplier_ = 0, base_ = 0;
  size_t allowed_length_ = 0;
  size_t last_n_ = 0;               // 0 if it is off
  std::vector<bool> breaks_;        // [vocabulary]
  std::vector<uint32_t> matches_;   // [distance] how many tokens before that far back equal the text's last ones
  std::vector<uint32_t> longests_;  // [vocabulary] all 0 between calls
};

}  // namespace hotrow
