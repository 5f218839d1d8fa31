#pragma once

#include "runtime/constraint/grammar.h"

namespace hotrow {

// Lets the texts of a grammar in llama.cpp's GBNF lead from `from` to the end. A malformed grammar, one with left
// recursion and one that no text satisfies are UsageErrors.
void add_gbnf(GrammarBuilder& builder, std::string_view text, const Tokenizer& tokenizer, StateId from);

std::shared_ptr<const Grammar> compile_gbnf(std::string_view text, const Tokenizer& tokenizer);

}  // namespace hotrow
