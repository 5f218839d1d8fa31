#pragma once

#include "runtime/chat/reply_format.h"

namespace hotrow {

// What the request's schema, tool choice and strict tools allow an answer to be. Null if the answer is free.
std::shared_ptr<const Grammar> reply_grammar(const ReplyFormat& format, const Conversation& conversation,
                                             const ChatRequest& request, const Tokenizer& tokenizer);

}  // namespace hotrow
