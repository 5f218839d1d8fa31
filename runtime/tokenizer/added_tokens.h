#pragma once

#include <bitset>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/token.h"

namespace hotrow {

// A token that is looked for in the text before that is split into words.
struct AddedToken {
  std::string content;
  Token id = 0;
  bool control = false;      // "special" in tokenizer.json
  bool normalized = false;   // looked for after normalization, in its own normalized form
  bool single_word = false;  // not matched inside a word
  bool strip_left = false;   // swallows the white space before it
  bool strip_right = false;
};

// Finds added tokens, leftmost first and then longest.
class AddedTokenMatcher {
 public:
  AddedTokenMatcher() = default;
  explicit AddedTokenMatcher(std::vector<AddedToken> tokens);

  // Reports the tokens and the non-empty stretches of `text` between them, in order.
  void split(std::string_view text, bool match_control, const std::function<void(std::string_view)>& on_text,
             const std::function<void(Token)>& on_token) const;

 private:
  const AddedToken* longest_prefix_of(std::string_view text) const;

  std::vector<AddedToken> tokens_;  // sorted by content
  std::bitset<256> first_bytes_;
};

}  // namespace hotrow
