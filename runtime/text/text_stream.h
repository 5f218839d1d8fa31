#pragma once

#include <span>
#include <string>

#include "runtime/text/tokenizer.h"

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

// Ends a text before the first of some strings. What may be the start of one is held back.
class StopFilter {
 public:
  // `stops` are valid UTF-8 and not empty, and must outlive the filter.
  explicit StopFilter(std::span<const std::string> stops) : stops_(stops) {}

  // The text that is now certain. Nothing more may be pushed once there is a match.
  std::string push(std::string_view text);
  std::string finish();

  const std::string* match() const { return match_; }
  bool holds_text() const { return !held_.empty(); }

 private:
  std::span<const std::string> stops_;
  std::string held_;
  const std::string* match_ = nullptr;
};

}  // namespace hotrow
