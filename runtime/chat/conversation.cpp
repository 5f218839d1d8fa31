#include "runtime/chat/conversation.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "runtime/base/error.h"

namespace hotrow {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Text;
using jinja::Value;
using Kind = OrderedJson::Kind;

constexpr auto from_request = jinja::Origin::request;
constexpr size_t max_name_bytes = 128;
constexpr auto calls_fix =
    R"(give a list of {"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}})";

// Some templates build a control token from the role, so it must be one that they expect.
constexpr std::string_view roles[] = {"system", "developer", "user", "assistant", "tool", "function"};

const OrderedJson* present(const OrderedJson& object, std::string_view key) {
  const OrderedJson* value = object.find(key);
  return value == nullptr || value->is(Kind::null) ? nullptr : value;
}

bool is_tool_name(std::string_view name) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.:/";
  return !name.empty() && name.size() <= max_name_bytes && name.find_first_not_of(allowed) == name.npos;
}

Text read_content(const OrderedJson& content, const std::string& place) {
  if (content.is(Kind::string)) return Text(content.text, from_request);
  if (!content.is(Kind::array))
    throw UsageError(place + ".content is not text", "give a string or a list of text parts");
  Text joined;
  for (const OrderedJson& part : content.items) {
    const OrderedJson* type = part.find("type", Kind::string);
    const bool is_text = type != nullptr && (type->text == "text" || type->text == "refusal");
    const OrderedJson* text = is_text ? part.find(type->text, Kind::string) : nullptr;
    if (text == nullptr) {
      throw UsageError(place + ".content has a part that is not text",
                       R"(give only parts like {"type": "text", "text": "..."}: the model reads no images or sound)");
    }
    joined.append(&part == &content.items.front() ? "" : "\n", from_request);
    joined.append(text->text, from_request);
  }
  return joined;
}

// Templates take arguments as an object. The API has a string, in which a model may have written anything.
Value read_arguments(const OrderedJson* given) {
  if (given == nullptr || (given->is(Kind::string) && given->text.empty())) return Dict();
  Value arguments = Value::from_json(*given, from_request);
  try {
    if (given->is(Kind::string)) arguments = Value::from_json(parse_ordered_json(given->text, ""), from_request);
  } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): they stay a string
  }
  if (arguments.is<Dict>()) return arguments;
  Dict wrapped;
  wrapped.set("arguments", std::move(arguments));
  return wrapped;
}

// Some templates print the whole function, so it has just its name and arguments, in the order that models write them.
Dict read_function(const OrderedJson* function, const std::string& place) {
  const OrderedJson* name = function != nullptr ? function->find("name", Kind::string) : nullptr;
  if (name == nullptr) throw UsageError(place + " has a call without a function's name", calls_fix);
  Dict dict;
  dict.set("name", Text(name->text, from_request));
  dict.set("arguments", read_arguments(present(*function, "arguments")));
  return dict;
}

// With the call of a message in OpenAI's older form.
List read_calls(const OrderedJson& message, const std::string& place) {
  List list;
  if (const OrderedJson* function = present(message, "function_call")) {
    Dict call;
    call.set("function", read_function(function, place));
    list.add(std::move(call));
  }
  const OrderedJson* calls = present(message, "tool_calls");
  if (calls == nullptr) return list;
  if (!calls->is(Kind::array)) throw UsageError(place + ".tool_calls is not a list", calls_fix);
  for (const OrderedJson& given : calls->items) {
    Dict function = read_function(given.find("function"), place);
    Dict call = *Value::from_json(given, from_request).as<Dict>();
    call.set("function", std::move(function));
    list.add(std::move(call));
  }
  return list;
}

// As in transformers, null fields are left out and reasoning goes by both of its names.
Dict read_message(const OrderedJson& message, const std::string& place) {
  const OrderedJson* given_role = message.find("role", Kind::string);
  if (given_role == nullptr || std::find(std::begin(roles), std::end(roles), given_role->text) == std::end(roles)) {
    throw UsageError(place + " has no known role", "use system, developer, user, assistant or tool");
  }
  const std::string role = given_role->text == "function" ? "tool" : given_role->text;
  const OrderedJson* content = present(message, "content");
  if (content == nullptr) content = message.find("refusal", Kind::string);
  if (content == nullptr && role != "assistant" && role != "tool") {
    throw UsageError(place + " has no content", "give a string or a list of text parts");
  }
  const OrderedJson* reasoning = nullptr;
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (reasoning == nullptr) reasoning = present(message, name);
  }
  Dict dict;
  if (reasoning != nullptr) dict.set("thinking", Value::from_json(*reasoning, from_request));
  List calls = read_calls(message, place);
  for (size_t i = 0; i < message.keys.size(); ++i) {
    const std::string& key = message.keys[i];
    if (message.items[i].is(Kind::null) || key == "function_call" || (key == "tool_calls" && calls.size() == 0))
      continue;
    dict.set(Text(key, from_request), Value::from_json(message.items[i], from_request));
  }
  dict.set("role", Text(role));
  if (content != nullptr) dict.set("content", read_content(*content, place));
  if (content == nullptr && calls.size() == 0) dict.set("content", Text());
  if (calls.size() > 0) dict.set("tool_calls", std::move(calls));
  if (reasoning != nullptr) dict.set("reasoning_content", Value::from_json(*reasoning, from_request));
  return dict;
}

}  // namespace

Conversation::Conversation(const ChatRequest& request) {
  read_messages(request);
  read_tools(request);
  read_variables(request);
}

void Conversation::read_messages(const ChatRequest& request) {
  const OrderedJson given = parse_ordered_json(request.messages, "messages");
  if (!given.is(Kind::array) || given.items.empty()) {
    throw UsageError("there are no messages", R"(give a list such as [{"role": "user", "content": "Hello"}])");
  }
  std::vector<Dict>& messages = transcript_.messages;
  for (const OrderedJson& message : given.items) {
    messages.push_back(read_message(message, fmt::format("messages[{}]", messages.size())));
  }
  if (!request.allows_prefill || role_of(messages.back()) != "assistant" || calls_of(messages.back()) != nullptr)
    return;
  prefill_.content = text_in(messages.back(), "content").bytes();
  prefill_.reasoning = text_in(messages.back(), "reasoning_content").bytes();
  messages.pop_back();
  if (messages.empty()) messages.push_back(make_message("user", {}));
}

void Conversation::read_variables(const ChatRequest& request) {
  const OrderedJson given =
      parse_ordered_json(request.variables.empty() ? "{}" : request.variables, "the template's variables");
  if (!given.is(Kind::object)) throw UsageError("the template's variables are not an object", "give a JSON object");
  for (const char* name : {"messages", "tools", "add_generation_prompt"}) {
    if (given.find(name) == nullptr) continue;
    throw UsageError(fmt::format("the template's variable \"{}\" cannot be set", name), "leave it out");
  }
  variables_ = *Value::from_json(given, from_request).as<Dict>();
}

void Conversation::read_tools(const ChatRequest& request) {
  constexpr auto fix = R"(give a list of {"type": "function", "function": {"name": ..., "parameters": {...}}})";
  definitions_ = parse_ordered_json(request.tools.empty() ? "[]" : request.tools, "tools");
  if (!definitions_.is(Kind::array)) throw UsageError("tools is not a list", fix);
  std::set<std::string_view> names;
  for (const OrderedJson& definition : definitions_.items) {
    const std::string place = fmt::format("tools[{}]", tools_.size());
    const OrderedJson *type = definition.find("type"), *function = definition.find("function", Kind::object);
    if (function == nullptr || (type != nullptr && type->text != "function")) {
      throw UsageError(place + " is not a function", fix);
    }
    const OrderedJson *name = function->find("name", Kind::string), *strict = function->find("strict");
    if (name == nullptr || !is_tool_name(name->text) || !names.insert(name->text).second) {
      throw UsageError(place + " has no name, an invalid one, or that of another tool",
                       fmt::format("give each its own, of up to {} letters, digits and _-.:/", max_name_bytes));
    }
    const OrderedJson* parameters = present(*function, "parameters");
    if (parameters != nullptr && !parameters->is(Kind::object)) {
      throw UsageError(place + " has parameters that are not a JSON Schema object", fix);
    }
    tools_.push_back({name->text, parameters, strict != nullptr && strict->is_true()});
  }
  if (!request.tool_name.empty() && !names.contains(request.tool_name)) {
    throw UsageError(fmt::format("tool_choice names \"{:.128}\", which is not in tools", request.tool_name),
                     "name one of the tools");
  }
  if (request.tool_choice == ToolChoice::required && tools_.empty()) {
    throw UsageError("tool_choice requires a call, but there are no tools", fix);
  }
  if (request.tool_choice == ToolChoice::none && request.tool_name.empty()) tools_.clear();
  if (!tools_.empty()) transcript_.tools = Value::from_json(definitions_, from_request);
}

}  // namespace hotrow
