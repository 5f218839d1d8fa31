#pragma once

#include <vector>

#include "runtime/tokenizer/pattern.h"

namespace hotrow {

// How a token's spelling becomes the bytes that it stands for. The fields apply in this order.
struct PieceDecoder {
  std::vector<std::pair<Pattern, std::string>> replacements;
  bool byte_alphabet = false;
  bool plain_added_tokens = false;    // they are not spelled in the byte alphabet
  bool byte_fallback = false;         // <0x0A> is one byte
  bool space_separated = false;       // a space goes before every token
  bool strips_leading_space = false;  // once, at the start of the whole text; left to TextStream

  std::string decode(std::string_view spelling, bool is_added) const;
};

}  // namespace hotrow
