#pragma once

#include "runtime/base/reporter.h"
#include "runtime/formats/gguf_header.h"
#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

// The SentencePiece or byte-level tokenizer in the tokenizer.ggml keys. It keeps no view of the header. Ids that only
// pad the vocabulary have no token, so its size() may be less than the length of the token list.
Tokenizer gguf_tokenizer(const GgufHeader& header, Reporter& reporter);

// The tokens that the keys name as the end of a text, a turn or a filled middle, in ascending order.
std::vector<Token> gguf_end_tokens(const GgufHeader& header);

}  // namespace hotrow
