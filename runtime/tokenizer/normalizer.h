#pragma once

#include "runtime/tokenizer/pattern.h"

namespace hotrow {

// Rewrites valid UTF-8 before it is split into words.
using Normalizer = std::function<std::string(std::string_view text)>;

// NFC is {.composed = true}; NFKD is {.compatibility = true}.
struct NormalForm {
  bool composed = false;
  bool compatibility = false;
};

// Steps that each lengthen a text would together take exponential time. Throws if `after` is far longer than any real
// step makes it: NFKD, the worst, gives 11 bytes for one.
void require_bounded_growth(std::string_view before, std::string_view after);

Normalizer unicode_normalizer(NormalForm form);
// Leaves empty text empty.
Normalizer prepend_normalizer(std::string prefix);
Normalizer replace_normalizer(Pattern pattern, std::string replacement);

}  // namespace hotrow
