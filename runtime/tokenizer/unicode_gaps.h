#pragma once

namespace hotrow {

// Models are trained on what the tokenizers library produces, and its Unicode tables are not those of our libraries.

// Its patterns know Unicode 16, and PCRE2 10.42 knows 14. For a character on which they disagree, this gives an old
// one of the same general category and UTF-8 length; for any other, `code` itself.
char32_t regex_stand_in(char32_t code);

// Its normal forms know Unicode 9, and utf8proc 2.8 knows 15. True for a character that only utf8proc would move,
// decompose or compose.
bool is_exempt_from_normalization(char32_t code);

}  // namespace hotrow
