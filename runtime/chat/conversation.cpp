#include "runtime/chat/conversation.h"

#include <fmt/core.h>

#include <set>

#include "runtime/base/error.h"

namespace hotrow {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Text;
using jinja::Value;

constexpr auto from_request = jinja::Origin::request;
constexpr size_t max_name_bytes = 128;

bool is_tool_name(std::string_view name) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.:/";
  return !name.empty() && name.size() <= max_name_bytes && name.find_first_not_of(allowed) == name.npos;
}

void set_fields(Dict& dict, const OrderedJson& fields) {
  for (const auto& field : fields.items()) {
    dict.set(Text(field.key(), from_request), Value::from_json(field.value(), from_request));
  }
}

// Some templates print the whole function, so it has just its name and arguments, in the order that models write them.
Dict call_dict(const PastCall& call) {
  Dict dict, function;
  set_fields(dict, call.fields);
  if (!call.id.empty()) dict.set("id", Text(call.id, from_request));
  function.set("name", Text(call.name, from_request));
  function.set("arguments", Value::from_json(call.arguments, from_request));
  dict.set("function", std::move(function));
  return dict;
}

// As in transformers, reasoning goes by both of its names.
Dict message_dict(const Message& message) {
  Dict dict;
  if (message.reasoning) dict.set("thinking", Text(*message.reasoning, from_request));
  set_fields(dict, message.fields);
  // Not marked as the request's: some templates build a control token from the role.
  dict.set("role", Text(role_names[static_cast<size_t>(message.role)]));
  if (message.content || message.calls.empty()) dict.set("content", Text(message.content.value_or(""), from_request));
  List calls;
  for (const PastCall& call : message.calls) calls.add(call_dict(call));
  if (calls.size() > 0) dict.set("tool_calls", std::move(calls));
  if (!message.call_id.empty()) dict.set("tool_call_id", Text(message.call_id, from_request));
  if (message.reasoning) dict.set("reasoning_content", Text(*message.reasoning, from_request));
  return dict;
}

}  // namespace

Conversation::Conversation(const ChatRequest& request) {
  add_messages(request);
  add_tools(request);
  add_variables(request);
}

void Conversation::add_messages(const ChatRequest& request) {
  std::span<const Message> turns = request.messages;
  if (turns.empty()) {
    throw UsageError("there are no messages", R"(give a list such as [{"role": "user", "content": "Hello"}])");
  }
  if (const Message& last = turns.back();
      request.allows_prefill && last.role == Speaker::assistant && last.calls.empty()) {
    prefill_ = {.content = last.content.value_or(""), .reasoning = last.reasoning.value_or("")};
    turns = turns.first(turns.size() - 1);
  }
  for (const Message& message : turns) transcript_.messages.push_back(message_dict(message));
  if (turns.empty()) transcript_.messages.push_back(make_message("user", {}));
}

void Conversation::add_variables(const ChatRequest& request) {
  if (!request.variables.is_object()) {
    throw UsageError("the template's variables are not an object", "give a JSON object");
  }
  for (const char* name : {"messages", "tools", "add_generation_prompt"}) {
    if (find_member(request.variables, name) == nullptr) continue;
    throw UsageError(fmt::format("the template's variable \"{}\" cannot be set", name), "leave it out");
  }
  set_fields(variables_, request.variables);
}

void Conversation::add_tools(const ChatRequest& request) {
  std::set<std::string_view> names;
  for (const Tool& tool : request.tools) {
    if (is_tool_name(tool.name) && names.insert(tool.name).second) continue;
    throw UsageError(fmt::format("tools[{}] has no name, an invalid one, or that of another tool", names.size()),
                     fmt::format("give each its own, of up to {} letters, digits and _-.:/", max_name_bytes));
  }
  if (!request.tool_name.empty() && !names.contains(request.tool_name)) {
    throw UsageError(fmt::format("tool_choice names \"{:.128}\", which is not in tools", request.tool_name),
                     "name one of the tools");
  }
  if (request.tool_choice == ToolChoice::required && request.tools.empty()) {
    throw UsageError("tool_choice requires a call, but there are no tools", "give some tools, or leave it out");
  }
  if (request.tools.empty() || (request.tool_choice == ToolChoice::none && request.tool_name.empty())) return;
  tools_ = request.tools;
  List definitions;
  for (const Tool& tool : tools_) definitions.add(Value::from_json(tool.definition, from_request));
  transcript_.tools = std::move(definitions);
}

}  // namespace hotrow
