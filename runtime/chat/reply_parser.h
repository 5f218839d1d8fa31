#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/chat/chat_template.h"

namespace hotrow {

struct ToolCall {
  std::string id;  // nine random letters and digits, the only form that Mistral's templates take back
  std::string name;
  std::string arguments;  // a JSON object
};

// For a stream: more of a call, while it is being written. The pieces of one that turns out malformed, or is cut short,
// never add up to a JSON object.
struct CallDelta {
  std::string id, name;  // only in its first piece
  std::string arguments;
  bool completes = false;
};

// An answer, or a piece of one. All text is valid UTF-8.
struct Reply {
  std::string content;
  std::string reasoning;
  std::vector<ToolCall> calls;
  std::vector<CallDelta> call_deltas;

  bool empty() const { return content.empty() && reasoning.empty() && calls.empty() && call_deltas.empty(); }
  void append(const Reply& piece) {
    content += piece.content;
    reasoning += piece.reasoning;
    calls.insert(calls.end(), piece.calls.begin(), piece.calls.end());
    for (const CallDelta& delta : piece.call_deltas) {
      if (call_deltas.empty() || !delta.id.empty()) call_deltas.push_back({delta.id, delta.name});
      call_deltas.back().arguments += delta.arguments;
      call_deltas.back().completes = delta.completes;
    }
  }
};

// Splits the tokens of one answer into content, reasoning and tool calls as they arrive. The whole answer is the sum
// of the pieces. Text that may begin a marker is held back, and a call is given once it is complete. What starts like
// a call but is not a valid call of one of the request's tools stays text.
class ReplyParser {
 public:
  // `tokenizer` must outlive it; `prompt` need not.
  ReplyParser(const ChatPrompt& prompt, const Tokenizer& tokenizer);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  // Takes every sampled token, control tokens too, but not the one that ends the answer.
  Reply push(Token token);
  // What was held back. Call it once, however the answer ended.
  Reply finish();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace hotrow
