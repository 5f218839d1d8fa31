#include "runtime/chat/openai_format.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"

namespace hotrow {
namespace {

constexpr auto calls_fix =
    R"(give a list of {"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}})";
constexpr auto tools_fix = R"(give a list of {"type": "function", "function": {"name": ..., "parameters": {...}}})";

const OrderedJson* find_present(const OrderedJson& object, std::string_view key) {
  const OrderedJson* value = find_member(object, key);
  return value == nullptr || value->is_null() ? nullptr : value;
}

// Empty if there is no such string.
std::string string_member(const OrderedJson& object, std::string_view key) {
  const OrderedJson* value = find_member(object, key);
  return std::string(value != nullptr ? string_in(*value) : "");
}

std::string read_content(const OrderedJson& content, const std::string& place) {
  if (content.is_string()) return content.get<std::string>();
  if (!content.is_array()) throw UsageError(place + ".content is not text", "give a string or a list of text parts");
  std::string joined;
  for (const OrderedJson& part : content) {
    const std::string type = string_member(part, "type");
    const bool is_text = type == "text" || type == "refusal";
    const OrderedJson* text = is_text ? find_member(part, type, JsonType::string) : nullptr;
    if (text == nullptr) {
      throw UsageError(place + ".content has a part that is not text",
                       R"(give only parts like {"type": "text", "text": "..."}: the model reads no images or sound)");
    }
    if (&part != &content.front()) joined += '\n';
    joined += string_in(*text);
  }
  return joined;
}

PastCall read_function(const OrderedJson* function, const std::string& place) {
  if (function == nullptr || find_member(*function, "name", JsonType::string) == nullptr) {
    throw UsageError(place + " has a call without a function's name", calls_fix);
  }
  return {.name = string_member(*function, "name"),
          .arguments = read_call_arguments(find_present(*function, "arguments"))};
}

// With the call of a message in OpenAI's older form.
std::vector<PastCall> read_calls(const OrderedJson& message, const std::string& place) {
  std::vector<PastCall> calls;
  if (const OrderedJson* older = find_present(message, "function_call")) calls.push_back(read_function(older, place));
  const OrderedJson* listed = find_present(message, "tool_calls");
  if (listed == nullptr) return calls;
  if (!listed->is_array()) throw UsageError(place + ".tool_calls is not a list", calls_fix);
  for (const OrderedJson& given : *listed) {
    PastCall& call = calls.emplace_back(read_function(find_member(given, "function"), place));
    call.id = string_member(given, "id");
    for (const auto& field : given.items()) {
      call.fields[field.key()] = field.key() == "function" ? OrderedJson() : field.value();
    }
  }
  return calls;
}

// As in transformers, null fields are left out.
Message read_openai_message(const OrderedJson& given, const std::string& place) {
  Message message{.role = read_role(string_member(given, "role"), place)};
  const OrderedJson* content = find_present(given, "content");
  if (content == nullptr) content = find_member(given, "refusal", JsonType::string);
  if (content != nullptr) {
    message.content = read_content(*content, place);
  } else if (message.role != Speaker::assistant && message.role != Speaker::tool) {
    throw UsageError(place + " has no content", "give a string or a list of text parts");
  }
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    const OrderedJson* reasoning = find_member(given, name, JsonType::string);
    if (reasoning != nullptr && !message.reasoning) message.reasoning = string_in(*reasoning);
  }
  message.calls = read_calls(given, place);
  message.call_id = string_member(given, "tool_call_id");
  for (const auto& field : given.items()) {
    const std::string& key = field.key();
    if (field.value().is_null() || key == "function_call" || (key == "tool_calls" && message.calls.empty())) continue;
    const bool is_member = key == "role" || key == "content" || key == "tool_calls";
    message.fields[key] = is_member ? OrderedJson() : field.value();
  }
  return message;
}

Tool read_tool(const OrderedJson& definition, const std::string& place) {
  const OrderedJson* type = find_member(definition, "type");
  const OrderedJson* function = find_member(definition, "function", JsonType::object);
  if (function == nullptr || (type != nullptr && *type != "function")) {
    throw UsageError(place + " is not a function", tools_fix);
  }
  const OrderedJson *parameters = find_present(*function, "parameters"), *strict = find_member(*function, "strict");
  if (parameters != nullptr && !parameters->is_object()) {
    throw UsageError(place + " has parameters that are not a JSON Schema object", tools_fix);
  }
  return {.name = string_member(*function, "name"),
          .strict = strict != nullptr && *strict == true,
          .definition = definition};
}

}  // namespace

OrderedJson read_call_arguments(const OrderedJson* given) {
  if (given == nullptr || (given->is_string() && string_in(*given).empty())) return OrderedJson::object();
  OrderedJson arguments = given->is_string() ? try_parse_ordered_json(string_in(*given)).value_or(*given) : *given;
  if (arguments.is_object()) return arguments;
  OrderedJson wrapped;
  wrapped["arguments"] = std::move(arguments);
  return wrapped;
}

Speaker read_role(std::string_view name, const std::string& place) {
  if (name == "function") return Speaker::tool;
  const auto* found = std::ranges::find(role_names, name);
  if (found != std::end(role_names)) return static_cast<Speaker>(found - role_names);
  throw UsageError(place + " has no known role", "use system, developer, user, assistant or tool");
}

std::vector<Message> read_openai_messages(const OrderedJson& messages) {
  std::vector<Message> all;
  if (!messages.is_array()) return all;  // a request without any is refused
  for (const OrderedJson& message : messages) {
    all.push_back(read_openai_message(message, fmt::format("messages[{}]", all.size())));
  }
  return all;
}

std::vector<Tool> read_openai_tools(const OrderedJson& tools) {
  if (!tools.is_array()) throw UsageError("tools is not a list", tools_fix);
  std::vector<Tool> all;
  for (const OrderedJson& tool : tools) all.push_back(read_tool(tool, fmt::format("tools[{}]", all.size())));
  return all;
}

}  // namespace hotrow
