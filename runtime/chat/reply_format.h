#pragma once

#include <string>

#include "runtime/chat/calls/call_reader.h"
#include "runtime/chat/chat_template.h"
#include "runtime/chat/conversation.h"

namespace hotrow {

// How one answer marks its parts. A marker that is a control token is spelled as marked_piece() gives it.
struct ReplyFormat {
  CallFormat calls;
  std::vector<std::string> call_starts, call_ends;  // the ways to write those of a block, the usual one first
  std::string think_start, think_end;               // empty if this answer has no reasoning
  bool starts_thinking = false;                     // the prompt has opened it
  // The prompt ends in a prefill: of the reasoning if it starts thinking, or else of the content.
  bool continues = false;
  // Where each part of an answer is a message with a header, as in gpt-oss. Empty otherwise.
  struct {
    std::string start, channel, constrain, message, end;
    std::string reasoning, content;  // their usual headers
  } messages;

  bool has_messages() const { return !messages.message.empty(); }
};

// `source` is the template, and `prompt` what it rendered.
ReplyFormat reply_format(const TemplateTraits& traits, std::string_view source, const Conversation& conversation,
                         std::string_view prompt, const Tokenizer& tokenizer);

// Appends to `prompt` what the model would have written up to the end of `prefill`, and makes `format` start there.
// Returns what it wrote, which has no reasoning if this answer can have none.
Prefill write_prefill(Prefill prefill, const TemplateTraits& traits, ReplyFormat& format, jinja::Text& prompt);

}  // namespace hotrow
