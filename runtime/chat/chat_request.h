#pragma once

#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/base/ordered_json.h"

// A conversation, whichever API it came through. All text is valid UTF-8.
namespace hotrow {

enum class Speaker { system, developer, user, assistant, tool };

// By Speaker: the roles as OpenAI's API and templates spell them.
constexpr std::string_view role_names[] = {"system", "developer", "user", "assistant", "tool"};

// A call that the assistant made in an earlier turn.
struct PastCall {
  std::string id;
  std::string name;
  OrderedJson arguments = OrderedJson::object();
  OrderedJson fields = OrderedJson::object();  // as Message::fields
};

struct Message {
  Speaker role = Speaker::user;
  std::optional<std::string> content;
  std::optional<std::string> reasoning;
  std::vector<PastCall> calls;
  std::string call_id;  // of the call that a tool's message answers
  // Further fields for the template, in the client's order. A null holds the place of one of the members above.
  OrderedJson fields = OrderedJson::object();
};

struct Tool {
  std::string name;
  bool strict = false;
  OrderedJson definition;  // as templates take it: {"type": "function", "function": {"name": ..., "parameters": ...}}

  // A JSON Schema; null if it takes none.
  const OrderedJson* parameters() const {
    return find_member(*find_member(definition, "function"), "parameters", JsonType::object);
  }
};

enum class ToolChoice { automatic, none, required };

struct ChatRequest {
  std::vector<Message> messages;
  std::vector<Tool> tools;
  ToolChoice tool_choice = ToolChoice::automatic;
  std::string tool_name;  // if not empty, the answer is one call of this tool
  bool parallel_tool_calls = true;
  std::shared_ptr<const OrderedJson> response_schema;  // a JSON Schema for the content; null for free text
  bool has_loose_schema = false;                       // its keywords that cannot be enforced are left out
  std::string grammar;                                 // or one in GBNF
  OrderedJson variables = OrderedJson::object();       // further ones for the template, such as enable_thinking
  std::optional<std::time_t> now;                      // what the template's strftime_now sees, in place of the clock
  std::string reasoning_effort;   // OpenAI's level, or empty. The template gets the nearest one that it accepts
  std::optional<size_t> context;  // as in EncodeOptions: a far longer conversation throws PromptTooLong
  bool allows_prefill = true;     // if not, a last message of the assistant's is a finished turn

  bool constrains_content() const { return response_schema != nullptr || !grammar.empty(); }
};

}  // namespace hotrow
