#pragma once

#include "runtime/tokenizer/pattern.h"

namespace hotrow {

constexpr std::string_view gpt2_words = R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// A stretch of text that no token reaches beyond.
struct Word {
  std::string_view text;  // valid UTF-8, never empty; lives only as long as the call that receives it
  bool starts_input;
};

using WordHandler = std::function<void(Word)>;
// Cuts a word into smaller ones, and may respell them.
using PreTokenizer = std::function<void(Word, const WordHandler&)>;

// What becomes of a match.
enum class Delimiter { removed, isolated, merged_with_previous, merged_with_next, contiguous };
enum class SpacePrefix { never, first, always };

// `invert` makes the gaps between matches the delimiters.
PreTokenizer split_on(Pattern pattern, Delimiter delimiter, bool invert = false);
PreTokenizer split_digits(bool individually);
PreTokenizer split_punctuation(Delimiter delimiter);
// Respells words in the byte alphabet, after GPT-2's split into words if `split`.
PreTokenizer byte_level(bool prefix_space, bool split);
// SentencePiece's convention: `marker` replaces each space, and starts a new word if `split`.
PreTokenizer metaspace(std::string marker, SpacePrefix prefix, bool split);

}  // namespace hotrow
