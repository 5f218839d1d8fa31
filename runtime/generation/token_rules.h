#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/constraint/constraint.h"

namespace hotrow {

struct Model;

// What all of a model's answers need to know of its tokens. Safe to share between threads.
class TokenRules {
 public:
  // `its_tokenizer` must outlive it.
  TokenRules(const Model& model, const Tokenizer& its_tokenizer);

  // Built on first use, since only answers with a grammar need it.
  const TokenTrie& trie() const;

  const Tokenizer& tokenizer;
  const size_t vocabulary;                     // logits for each position
  const size_t width;                          // floats in its final state
  const std::vector<Token> end_tokens;         // ascending
  const std::vector<std::string> end_strings;  // the model's own stop strings
  const std::vector<Token> padding;            // ids that have a logit but no token, and must never be sampled

 private:
  mutable std::once_flag trie_built_;
  mutable std::optional<TokenTrie> trie_;
};

}  // namespace hotrow
