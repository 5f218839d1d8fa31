#pragma once

#include <set>

#include "runtime/tokenizer/tokenizer.h"

// Model files often fail to name every token that ends an answer, so llama.cpp knows some by their spelling. So do we.
namespace hotrow {

// Whether a token so spelled ends a text or a turn. It is a control token then, whatever type a converter gave it.
bool is_turn_end(std::string_view spelling);

// The ends of a text, of a turn, and of the middle that a code model fills in.
std::set<Token> spelled_end_tokens(const Tokenizer& tokenizer);

}  // namespace hotrow
