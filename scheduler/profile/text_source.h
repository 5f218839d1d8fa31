#pragma once

#include <optional>

#include "runtime/base/function_ref.h"
#include "runtime/model/model.h"
#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

struct TextRequest {
  std::optional<Path> file;  // text or JSON Lines; without it, built-in text
  Path chat_template;        // in place of the model's
  size_t max_tokens = SIZE_MAX;
};

using SequenceConsumer = FunctionRef<void(std::span<const Token>)>;

// Streams the text as sequences that each start from an empty KV cache: windows of text, or conversations as the chat
// template renders them, of at most `context` tokens. Returns what it found, such as "a chat log".
std::string_view read_sequences(const TextRequest& request, const Model& model, const Tokenizer& tokenizer,
                                size_t context, SequenceConsumer consumer);

}  // namespace hotrow
