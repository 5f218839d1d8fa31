#pragma once

#include "runtime/model/model.h"
#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

// The tokens that end an answer, in ascending order: those that any of the model's documents names, since they often
// disagree, and those known by their spelling.
std::vector<Token> end_tokens(const Model& model, const Tokenizer& tokenizer);

}  // namespace hotrow
