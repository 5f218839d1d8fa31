#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/base/file.h"
#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

struct ChatRequest;
struct Grammar;
struct Model;
struct ReplyFormat;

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
  bool has_schema = false;                    // a schema or GBNF decides where the content ends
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

  const std::string& source() const;
  // For the report: whose words explain tools to the model, and why.
  std::string describe_tools() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace hotrow
