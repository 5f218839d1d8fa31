#pragma once

#include <vector>

#include "runtime/chat/calls/call_syntax.h"
#include "runtime/chat/jinja/value.h"

namespace hotrow {

// What a template does with each part of a conversation. As it stands here, it hands all of them over unchanged.
struct TemplateTraits {
  const CallSyntax* calls = &own_call_syntax();
  bool knows_tools = true;  // if not, tools, calls and results are written into the messages, in the tagged style
  bool shows_calls = true;
  bool knows_developer = true;
  bool writes_empty_thought = false;  // before an answer that has no reasoning
};

// Messages and tools, as a template gets them. Each message has a role, and each call and tool a `function` with a
// name. A call's `arguments` are an object.
struct Transcript {
  std::vector<jinja::Dict> messages;
  jinja::Value tools = jinja::None();  // or a list
};

inline std::string_view role_of(const jinja::Dict& message) { return message.find("role")->text().bytes(); }

// Empty if there is no such string.
inline jinja::Text text_in(const jinja::Dict& dict, std::string_view key) {
  const jinja::Value* value = dict.find(key);
  return value != nullptr && value->is<jinja::Text>() ? value->text() : jinja::Text();
}

// Null if it has none.
inline const jinja::List* calls_of(const jinja::Dict& message) {
  const jinja::Value* calls = message.find("tool_calls");
  return calls != nullptr ? calls->as<jinja::List>() : nullptr;
}

inline jinja::Dict make_message(std::string_view role, jinja::Text content) {
  jinja::Dict message;
  message.set("role", jinja::Text(role));
  message.set("content", std::move(content));
  return message;
}

// A list of calls or tools, after `edit(entry, function)` on each.
template <class Edit>
jinja::List edit_functions(const jinja::List& entries, Edit edit) {
  jinja::List edited;
  for (const jinja::Value& given : entries) {
    jinja::Dict entry = *given.as<jinja::Dict>();
    jinja::Dict function = *entry.find("function")->as<jinja::Dict>();
    edit(entry, function);
    entry.set("function", std::move(function));
    edited.add(std::move(entry));
  }
  return edited;
}

}  // namespace hotrow
