#pragma once

#include <string_view>

#include "runtime/base/error.h"

// Refusing a prompt in a time that depends on the context, and not on the prompt.
namespace hotrow {

class PromptTooLong : public UsageError {
 public:
  // `length` is what is known of it, such as "over 9000 tokens".
  PromptTooLong(std::string_view length, size_t context);
};

// A prompt is tokenized this far, so that one that is only somewhat too long is told its exact length.
size_t most_counted_tokens(size_t context);
// Throws PromptTooLong if `tokens` are more than that.
void require_countable(size_t tokens, size_t context);

}  // namespace hotrow
