#pragma once

#include <array>

#include "runtime/tokenizer/token_table.h"

namespace hotrow {

// A character with no token becomes its byte tokens, failing that `unknown`, and failing that is dropped.
struct BpeOptions {
  bool byte_fallback = false;  // bytes are spelled <0x0A>
  std::optional<Token> unknown;
  bool fuse_unknown = false;   // a run of unknown characters gives one token
  bool ignore_merges = false;  // a word that is in the vocabulary is one token, whatever the merges would give
};

// Byte-pair encoding: starts from a word's characters and keeps joining the adjacent pair of lowest rank,
// the leftmost among equals.
class Bpe {
 public:
  struct Merge {
    Token left, right, joined;
    uint32_t rank;
  };

  // Reused from word to word.
  struct Workspace {
    struct Symbol {
      Token token;
      int32_t previous, next;  // -1 at the ends of the word
    };
    struct Candidate {
      double rank;
      int32_t position;  // of the left symbol
      Token joined;
    };
    std::vector<Symbol> symbols;
    std::vector<Candidate> heap;
    std::vector<uint32_t> offsets;  // [position]: where its character starts in the word; for joining by score
  };

  Bpe(TokenTable vocabulary, std::vector<Merge> merges, const BpeOptions& options);
  // SentencePiece's variant: any pair that spells a token may join, and the highest of `scores` [id] goes first.
  static Bpe by_score(TokenTable vocabulary, std::vector<float> scores, const BpeOptions& options);

  // Appends the tokens of `word`, which is valid UTF-8, in O(n log n).
  void encode(std::string_view word, Workspace& work, std::vector<Token>& tokens) const;
  // Whether it is a token or has byte tokens.
  bool can_encode(std::string_view character) const {
    return vocabulary_.find(character) || has_byte_tokens(character);
  }
  const TokenTable& vocabulary() const { return vocabulary_; }

 private:
  void split_into_symbols(std::string_view word, std::vector<Workspace::Symbol>& symbols) const;
  void encode_by_score(std::string_view word, Workspace& work, std::vector<Token>& tokens) const;
  bool has_byte_tokens(std::string_view character) const;
  const Merge* find_merge(Token left, Token right) const;

  TokenTable vocabulary_;
  BpeOptions options_;
  std::vector<Merge> merges_;          // sorted by left, then right
  std::vector<uint32_t> first_merge_;  // [left]: where its merges start; one more entry marks the end
  std::vector<float> scores_;          // [id]; empty unless they take the place of merges
  std::array<std::optional<Token>, 256> byte_tokens_;
};

}  // namespace hotrow
