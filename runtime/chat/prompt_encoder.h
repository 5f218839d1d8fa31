#pragma once

#include <bitset>
#include <map>
#include <set>

#include "runtime/chat/jinja/text.h"
#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

// Tokenizes a rendered conversation so that only the template can write a reserved token: a control token, or another
// added token that the template uses.
class PromptEncoder {
 public:
  // `template_text` holds all that the template may write. `tokenizer` must outlive the encoder.
  PromptEncoder(const Tokenizer& tokenizer, std::string_view template_text);

  // `context` is as in EncodeOptions.
  std::vector<Token> encode(const jinja::Text& text, std::optional<size_t> context) const;

 private:
  struct Spellings {
    std::vector<size_t> cuts;  // offsets inside those to which the request contributed
    std::vector<Token> own;    // the template's, in order
  };

  Spellings find_spellings(const jinja::Text& text) const;
  std::vector<Token> encode_continuation(std::string_view text, EncodeOptions as_written) const;

  const Tokenizer* tokenizer_;
  std::map<std::string, Token, std::less<>> by_spelling_;
  std::set<Token> reserved_;
  std::bitset<256> first_bytes_;
};

}  // namespace hotrow
