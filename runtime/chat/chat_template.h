#pragma once

#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/base/file.h"
#include "runtime/text/tokenizer.h"

namespace hotrow {

struct Grammar;
struct Model;
struct ReplyFormat;

enum class ToolChoice { automatic, none, required };

// A conversation as OpenAI's API states it. JSON is passed as text, in which the order of keys matters.
struct ChatRequest {
  // An array. Content is a string, null, or a list of text parts; a call's `arguments` are JSON in a string.
  std::string messages;
  std::string tools;  // an array of {"type": "function", "function": {...}}, or empty
  ToolChoice tool_choice = ToolChoice::automatic;
  std::string tool_name;  // if not empty, the answer is one call of this tool
  bool parallel_tool_calls = true;
  std::string response_schema;     // a JSON Schema for the content, such as {"type": "object"}; empty for free text
  std::string variables;           // an object of further template variables, such as enable_thinking, or empty
  std::optional<std::time_t> now;  // what the template's strftime_now sees, in place of the clock
  std::string reasoning_effort;    // OpenAI's level, or empty. The template gets the nearest one that it accepts
  std::optional<size_t> context;   // as in EncodeOptions: a far longer conversation throws PromptTooLong
  bool allows_prefill = true;      // if not, a last message of the assistant's is a finished turn
};

// The start of the answer: a last message that is the assistant's and calls no tool.
struct Prefill {
  std::string content;
  std::string reasoning;
};

struct ChatPrompt {
  std::string text;
  std::vector<Token> tokens;                  // complete: add no BOS
  std::shared_ptr<const Grammar> grammar;     // if not null, the answer must be sampled under a Constraint
  std::shared_ptr<const ReplyFormat> format;  // for ReplyParser
  Prefill prefill;                            // in the prompt, so ReplyParser gives only what follows it
  bool has_schema = false;                    // the grammar makes the content JSON
};

// For text that is continued without a template. `schema` is from compile_json_schema(), or null.
inline ChatPrompt plain_prompt(std::vector<Token> tokens, const std::shared_ptr<const Grammar>& schema) {
  return {.tokens = std::move(tokens), .grammar = schema, .has_schema = schema != nullptr};
}

// A model's Jinja chat template. Cheap to copy, and safe to share between threads.
class ChatTemplate {
 public:
  // The template in `file`, or else the model's template of that name. If `file` is empty, the model's usual one; a
  // model without one is an Error.
  // `tokenizer` must outlive it.
  ChatTemplate(const Model& model, const Tokenizer& tokenizer, const Path& file = {});

  // The prompt for the assistant's next turn, with the ids that transformers gives, except that text from the request
  // never becomes a control token, and that a conversation is adapted if the template would refuse or drop some of it.
  // A malformed request, one that the template rejects even so, and a schema that cannot be enforced are UsageErrors.
  ChatPrompt prepare(const ChatRequest& request) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace hotrow
