#include "runtime/tokenizer/text_stream.h"

#include <algorithm>
#include <utility>

#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

constexpr const char* replacement_character = "\uFFFD";

// Whether more bytes could make a character of these. A second byte may be limited to the top or the bottom of the
// continuation range, so trying both ends is enough.
bool can_start_character(const std::string& bytes) {
  return first_character(bytes + "\x80\x80\x80").size > 0 || first_character(bytes + "\xBF\xBF\xBF").size > 0;
}

}  // namespace

TextStream::TextStream(const Tokenizer& tokenizer, bool at_start)
    : tokenizer_(&tokenizer), strip_space_(at_start && tokenizer.strips_leading_space()) {}

std::string TextStream::push(Token token) {
  std::string text;
  if (tokenizer_->is_control(token)) return text;
  for (const char byte : tokenizer_->piece(token)) {
    if (std::exchange(strip_space_, false) && byte == ' ') continue;
    if (!partial_.empty() && !can_start_character(partial_ + byte)) text += finish();
    partial_ += byte;
    if (first_character(partial_).size > 0) {
      text += std::exchange(partial_, {});
    } else if (!can_start_character(partial_)) {
      text += finish();
    }
  }
  return text;
}

std::string TextStream::finish() { return std::exchange(partial_, {}).empty() ? "" : replacement_character; }

bool starts_text(const Tokenizer& tokenizer, std::span<const Token> prompt) {
  return std::all_of(prompt.begin(), prompt.end(), [&](Token token) { return tokenizer.is_control(token); });
}

}  // namespace hotrow
