#include "runtime/tokenizer/prompt_limit.h"

#include <fmt/core.h>

namespace hotrow {

PromptTooLong::PromptTooLong(std::string_view length, size_t context)
    : UsageError(fmt::format("the prompt has {}, and the context holds {} tokens", length, context),
                 "shorten it, or raise the context (-c)") {}

size_t most_counted_tokens(size_t context) { return 2 * context + 4096; }

void require_countable(size_t tokens, size_t context) {
  const size_t most = most_counted_tokens(context);
  if (tokens > most) throw PromptTooLong(fmt::format("over {} tokens", most), context);
}

}  // namespace hotrow
