#pragma once

#include <span>

#include "runtime/chat/chat_request.h"
#include "runtime/chat/chat_template.h"
#include "runtime/chat/transcript.h"

namespace hotrow {

// A request's messages, tools and variables, as a template's values. One that contradicts itself is a UsageError.
class Conversation {
 public:
  // `request` must outlive it.
  explicit Conversation(const ChatRequest& request);

  // Those that may be called.
  std::span<const Tool> tools() const { return tools_; }
  // All but the prefill.
  const Transcript& transcript() const { return transcript_; }
  const Prefill& prefill() const { return prefill_; }
  const jinja::Dict& variables() const { return variables_; }

 private:
  void add_messages(const ChatRequest& request);
  void add_tools(const ChatRequest& request);
  void add_variables(const ChatRequest& request);

  std::span<const Tool> tools_;
  Transcript transcript_;
  Prefill prefill_;
  jinja::Dict variables_;
};

}  // namespace hotrow
