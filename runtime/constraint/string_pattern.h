#pragma once

#include "runtime/constraint/language.h"

namespace hotrow {

// Strings in which the regular expression finds a match. Where ECMA-262 and Python disagree on a class such as \w,
// only characters on which they agree are used. Look-around, unless it looks ahead from the very start,
// back-references and the like are UsageErrors, and so is a long pattern that is too ambiguous to determinize.
Language language_of_pattern(std::string_view pattern, GrammarBuilder& budget);

// Strings of a JSON Schema format such as "date-time". One that is not known is a UsageError.
Language language_of_format(std::string_view format, GrammarBuilder& budget);
bool is_known_format(std::string_view format);

}  // namespace hotrow
