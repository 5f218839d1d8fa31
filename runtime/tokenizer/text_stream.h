#pragma once

#include <span>
#include <string>

#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

// Turns tokens into valid UTF-8 as they arrive. Invalid bytes become U+FFFD, and control tokens print nothing.
class TextStream {
 public:
  // `at_start` is false when the tokens continue a text, so that their first space is a real one.
  // `tokenizer` must outlive the stream.
  explicit TextStream(const Tokenizer& tokenizer, bool at_start);

  // The characters that `token` completes.
  std::string push(Token token);
  // U+FFFD if the last character was cut short.
  std::string finish();

 private:
  const Tokenizer* tokenizer_;
  bool strip_space_;
  std::string partial_;  // the start of a character, up to 3 bytes
};

// Whether what follows `prompt` is the start of a text, for TextStream's `at_start`.
bool starts_text(const Tokenizer& tokenizer, std::span<const Token> prompt);

}  // namespace hotrow
