#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/constraint/shortlist.h"
#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

// The texts that an answer may be. Immutable, so any number of answers can share one.
struct Grammar;

// JSON that satisfies `schema`: "{}" is any value. Bad JSON, a keyword that is not enforced, a schema that nothing
// satisfies and one past the size limits are UsageErrors.
std::shared_ptr<const Grammar> compile_json_schema(std::string_view schema);

// Whether the text that the grammar says is written starts a valid one. A Constraint needs that.
bool can_go_on(const std::shared_ptr<const Grammar>& grammar);

// A vocabulary, arranged so that tokens with the same start are tested together. Make one for each model. It is safe
// to share between threads.
class TokenTrie {
 public:
  // `end_tokens` are those that end an answer. `tokenizer` must outlive the trie.
  TokenTrie(const Tokenizer& tokenizer, std::vector<Token> end_tokens);

 private:
  friend class Constraint;

  // In depth-first order. Tokens with equal bytes have a node each.
  struct Node {
    uint32_t after;  // the first node that is not below this one
    Token token;     // the one that ends here, or -1
    uint16_t depth;  // bytes before this one
    uint8_t byte;
  };

  bool ends_answer(Token token) const;
  bool holds(Token token) const;

  const Tokenizer* tokenizer_;
  std::vector<Token> end_tokens_;
  std::vector<Node> nodes_;
};

// Keeps one answer inside a grammar.
class Constraint {
 public:
  // `trie` must outlive it.
  Constraint(const TokenTrie& trie, std::shared_ptr<const Grammar> grammar);
  Constraint(Constraint&&) noexcept;
  Constraint& operator=(Constraint&&) noexcept;
  ~Constraint();

  // Sets to -infinity the logits[vocabulary] of the tokens that may not come next. End tokens may only once the text
  // is complete. It is an Error if no token is left. The work for each token is bounded: where a grammar is too
  // ambiguous for that, only short tokens are allowed, and at worst only some of its readings are followed.
  // If enough of the shortlist are allowed, no other token is tested or masked.
  void mask(std::span<float> logits, Shortlist shortlist = {});
  // Moves past a token that mask() allowed.
  void accept(Token token);
  // Whether the answer may end here.
  bool complete() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace hotrow
