#pragma once

#include "runtime/chat/chat_template.h"
#include "runtime/chat/transcript.h"

namespace hotrow {

struct Tool {
  std::string name;
  const OrderedJson* parameters;  // null if it takes none
  bool strict;
};

// A request's messages, tools and variables. Malformed ones are a UsageError.
class Conversation {
 public:
  explicit Conversation(const ChatRequest& request);
  Conversation(const Conversation&) = delete;

  // Those that may be called.
  const std::vector<Tool>& tools() const { return tools_; }
  // All but the prefill.
  const Transcript& transcript() const { return transcript_; }
  const Prefill& prefill() const { return prefill_; }
  const jinja::Dict& variables() const { return variables_; }

 private:
  void read_messages(const ChatRequest& request);
  void read_tools(const ChatRequest& request);
  void read_variables(const ChatRequest& request);

  OrderedJson definitions_;
  std::vector<Tool> tools_;
  Transcript transcript_;
  Prefill prefill_;
  jinja::Dict variables_;
};

}  // namespace hotrow
