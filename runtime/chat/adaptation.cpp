#include "runtime/chat/adaptation.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>

#include "runtime/chat/jinja/operators.h"
#include "runtime/chat/jinja/printing.h"

namespace hotrow {

const std::string_view tool_instructions =
    "To call a tool, answer in this form:\n"
    "<tool_call>\n{\"name\": \"the tool's name\", \"arguments\": {\"a parameter\": \"its value\"}}\n</tool_call>\n"
    "The result comes back between <tool_response> and </tool_response>. If no tool helps, answer as usual.";

namespace {

using jinja::Dict;
using jinja::List;
using jinja::Text;
using jinja::Value;
using Messages = std::vector<Dict>;

bool is_system(const Dict& message) { return role_of(message) == "system" || role_of(message) == "developer"; }

// For a key that is missing or None.
void set_default(Dict& dict, std::string_view key, Value value) {
  const Value* given = dict.find(key);
  if (given == nullptr || given->is<jinja::None>()) dict.set(key, std::move(value));
}

void add_paragraph(Text& text, const Text& paragraph) {
  if (text.size() > 0 && paragraph.size() > 0) text.append("\n\n");
  text.append(paragraph);
}

// The last of `run`, with the content of all.
Dict joined(std::span<const Dict> run) {
  if (run.size() == 1) return run.front();
  Text content;
  for (const Dict& message : run) add_paragraph(content, text_in(message, "content"));
  Dict last = run.back();
  last.set("content", std::move(content));
  return last;
}

template <class Edit>
void edit_calls(Dict& message, Edit edit) {
  if (const List* calls = calls_of(message)) message.set("tool_calls", edit_functions(*calls, edit));
}

// Calls `edit(schema)` for each parameter of each tool.
template <class Edit>
void edit_parameters(Value& tools, Edit edit) {
  if (!tools.is<List>()) return;
  tools = edit_functions(*tools.as<List>(), [&](Dict& /*tool*/, Dict& function) {
    set_default(function, "parameters", Dict());
    Dict parameters = *function.find("parameters")->as<Dict>(), properties;
    if (const Value* given = parameters.find("properties"); given != nullptr && given->is<Dict>()) {
      for (const auto& [name, schema] : *given->as<Dict>()) properties.set(name, edit(schema));
    }
    set_default(parameters, "type", Text("object"));
    parameters.set("properties", std::move(properties));
    set_default(parameters, "required", List());
    function.set("parameters", std::move(parameters));
  });
}

void add_call_details(Messages& messages) {
  std::map<std::string, Text, std::less<>> names;  // by call id
  for (Dict& message : messages) {
    edit_calls(message, [&](Dict& call, const Dict& function) {
      set_default(call, "type", Text("function"));
      names[std::string(text_in(call, "id").bytes())] = text_in(function, "name");
    });
    const auto name = names.find(text_in(message, "tool_call_id").bytes());
    if (role_of(message) == "tool" && name != names.end()) set_default(message, "name", name->second);
  }
}

void add_tool_details(Value& tools) {
  tools = edit_functions(tools.is<List>() ? *tools.as<List>() : List(), [](Dict& tool, Dict& function) {
    set_default(tool, "type", Text("function"));
    set_default(function, "description", Text());
  });
  edit_parameters(tools, [](const Value& schema) {
    if (!schema.is<Dict>()) return schema;
    Dict described = *schema.as<Dict>();
    set_default(described, "description", Text());
    return Value(std::move(described));
  });
}

void describe_parameters(Value& tools) {
  edit_parameters(tools, [](const Value& schema) {
    const Text type = schema.is<Dict>() ? text_in(*schema.as<Dict>(), "type") : Text();
    Dict plain;
    plain.set("type", type.size() > 0 ? type : Text("any"));
    plain.set("description", jinja::to_json(schema));
    return plain;
  });
}

// Numbered in order, so that they stay the same as the conversation grows.
void shorten_call_ids(Messages& messages) {
  std::map<std::string, size_t> numbers;
  const auto shorten = [&](Dict& owner, const char* key) {
    const size_t number = numbers.emplace(text_in(owner, key).bytes(), numbers.size()).first->second;
    owner.set(key, Text(fmt::format("call{:05}", number)));
  };
  for (Dict& message : messages) {
    edit_calls(message, [&](Dict& call, const Dict& /*function*/) { shorten(call, "id"); });
    if (role_of(message) == "tool") shorten(message, "tool_call_id");
  }
}

void move_preambles_to_thoughts(Messages& messages, bool even_without_one) {
  for (Dict& message : messages) {
    Text thought = text_in(message, "thinking");
    if (calls_of(message) == nullptr || (thought.size() == 0 && !even_without_one)) continue;
    add_paragraph(thought, text_in(message, "content"));
    for (const char* key : {"thinking", "reasoning_content"}) message.set(key, thought);
    message.set("content", Text());
  }
}

Messages with_single_calls(const Messages& messages) {
  Messages split;
  for (size_t next = 0; next < messages.size();) {
    const Dict& message = messages[next++];
    const List* calls = calls_of(message);
    if (calls == nullptr) {
      split.push_back(message);
      continue;
    }
    std::multimap<std::string, const Dict*, std::less<>> results;  // by call id
    for (; next < messages.size() && role_of(messages[next]) == "tool"; ++next) {
      results.emplace(text_in(messages[next], "tool_call_id").bytes(), &messages[next]);
    }
    for (size_t i = 0; i < calls->size(); ++i) {
      List single;
      single.add((*calls)[i]);
      split.push_back(i == 0 ? message : make_message(role_of(message), {}));
      split.back().set("tool_calls", std::move(single));
      const Text id = text_in(*(*calls)[i].as<Dict>(), "id");
      const auto result = results.lower_bound(id.bytes());
      if (result == results.end() || result->first != id.bytes()) continue;
      split.push_back(*result->second);
      results.erase(result);
    }
    for (const auto& [id, result] : results) split.push_back(*result);
  }
  return split;
}

void keep_one_system_message(Messages& messages) {
  const auto first_turn = std::find_if_not(messages.begin(), messages.end(), is_system);
  for (Dict& message : std::span(first_turn, messages.end())) {
    if (is_system(message)) message.set("role", Text("user"));
  }
  if (first_turn == messages.begin()) return;
  messages.front() = joined({messages.begin(), first_turn});
  messages.front().set("role", Text("system"));
  messages.erase(messages.begin() + 1, first_turn);
}

void give_system_message_to_user(Messages& messages) {
  if (!is_system(messages.front())) return;
  messages.front().set("role", Text("user"));
  if (messages.size() == 1 || role_of(messages[1]) != "user") return;
  messages[1] = joined(std::span(messages).first(2));
  messages.erase(messages.begin());
}

// The user has the first turn. Calls and their results are part of the assistant's turn, which ends in an answer.
Messages with_alternating_roles(Messages messages) {
  std::erase_if(messages, [](const Dict& message) {
    return role_of(message) == "assistant" && calls_of(message) == nullptr && text_in(message, "content").size() == 0;
  });
  Messages turns;
  const auto awaits_first_turn = [&] { return turns.empty() || is_system(turns.back()); };
  for (size_t first = 0, end = 1; first < messages.size(); first = end++) {
    const std::string_view role = role_of(messages[first]);
    const auto is_open = [&](const Dict& message) {
      return role_of(message) != "tool" && calls_of(message) == nullptr;
    };
    while (end < messages.size() && role_of(messages[end]) == role && is_open(messages[end - 1])) ++end;
    if (role == "assistant" && awaits_first_turn()) turns.push_back(make_message("user", {}));
    if (role == "user" && !turns.empty() && !is_open(turns.back())) {
      turns.push_back(make_message("assistant", Text(" ")));  // some templates refuse an empty one
    }
    turns.push_back(joined(std::span(messages).subspan(first, end - first)));
  }
  if (awaits_first_turn()) turns.push_back(make_message("user", {}));
  return turns;
}

void escape_markers(Messages& messages) {
  for (Dict& message : messages) {
    for (const char* key : {"content", "thinking", "reasoning_content"}) {
      if (role_of(message) != "assistant" || message.find(key) == nullptr) continue;
      message.set(key, jinja::replace(text_in(message, key), "<|", Text("<\u200B|", jinja::Origin::request), SIZE_MAX));
    }
  }
}

Text as_python_calls(const List& functions) {
  Text text("[");
  for (const Value& function : functions) {
    if (text.size() > 1) text.append(", ");
    text.append(text_in(*function.as<Dict>(), "name"));
    text.append("(");
    std::string_view separator;
    for (const auto& [name, value] : *function.as<Dict>()->find("arguments")->as<Dict>()) {
      text.append(std::exchange(separator, ", "));
      text.append(name.text());
      text.append("=");
      text.append(jinja::to_json(value));
    }
    text.append(")");
  }
  text.append("]");
  return text;
}

// The message with its calls in its content, as the model would have written them.
Dict with_calls_written(const Dict& message, const TemplateTraits& traits) {
  const CallStyle style = traits.calls->style;
  const bool listed = style == CallStyle::listed || style == CallStyle::python;
  Text content = text_in(message, "content");
  List calls;
  for (const Value& call : *calls_of(message)) {
    const Value function = attribute_of(call, "function");
    calls.add(function);
    if (listed) continue;
    content.append(content.size() > 0 ? "\n<tool_call>\n" : "<tool_call>\n");
    content.append(jinja::to_json(function));
    content.append("\n</tool_call>");
  }
  if (listed) {
    content.append(traits.calls->markers.start);
    content.append(style == CallStyle::python ? as_python_calls(calls) : jinja::to_json(calls));
    content.append(traits.calls->markers.end);
  }
  return make_message(role_of(message), std::move(content));
}

// A run of results becomes one message from the user, since many templates want the roles to alternate.
Messages with_results_written(Messages messages) {
  Messages written;
  Text results;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (role_of(messages[i]) != "tool") {
      written.push_back(std::move(messages[i]));
      continue;
    }
    results.append(results.size() > 0 ? "\n<tool_response>\n" : "<tool_response>\n");
    results.append(text_in(messages[i], "content"));
    results.append("\n</tool_response>");
    if (i + 1 < messages.size() && role_of(messages[i + 1]) == "tool") continue;
    written.push_back(make_message("user", std::exchange(results, {})));
  }
  return written;
}

void describe_tools(Messages& messages, const List& tools) {
  Text description("You have these tools:\n");
  for (const Value& tool : tools) {
    description.append(jinja::to_json(attribute_of(tool, "function")));
    description.append("\n");
  }
  description.append(tool_instructions);
  if (role_of(messages.front()) != "system") messages.insert(messages.begin(), make_message("system", {}));
  Text content = text_in(messages.front(), "content");
  add_paragraph(content, description);
  messages.front().set("content", std::move(content));
}

void write_out_unknown_parts(Transcript& transcript, const TemplateTraits& traits) {
  for (Dict& message : transcript.messages) {
    if (role_of(message) == "developer" && !traits.knows_developer) message.set("role", Text("system"));
    if (calls_of(message) != nullptr && !(traits.knows_tools && traits.shows_calls)) {
      message = with_calls_written(message, traits);
    }
  }
  if (traits.knows_tools) return;
  transcript.messages = with_results_written(std::move(transcript.messages));
  if (const List* tools = transcript.tools.as<List>()) describe_tools(transcript.messages, *tools);
  transcript.tools = jinja::None();
}

}  // namespace

TemplateTraits adapt(TemplateTraits traits, Adaptations adaptations) {
  if (!adaptations[Adaptation::tools_as_text]) return traits;
  traits.knows_tools = false;
  // These frame the whole answer, not only its calls.
  if (traits.calls->style != CallStyle::harmony && !traits.calls->addresses_parts) traits.calls = &own_call_syntax();
  return traits;
}

Transcript adapt(Transcript transcript, const TemplateTraits& traits, Adaptations adaptations) {
  write_out_unknown_parts(transcript, adapt(traits, adaptations));
  Messages& messages = transcript.messages;
  if (adaptations[Adaptation::empty_content]) {
    for (Dict& message : messages) set_default(message, "content", Text());
  }
  if (adaptations[Adaptation::call_details]) add_call_details(messages);
  if (adaptations[Adaptation::described_parameters]) describe_parameters(transcript.tools);
  if (adaptations[Adaptation::tool_details]) add_tool_details(transcript.tools);
  if (adaptations[Adaptation::short_call_ids]) shorten_call_ids(messages);
  // Gemma 4's template would put a preamble after the results, and end the turn there.
  const bool misplaces_preambles = adapt(traits, adaptations).calls->style == CallStyle::braces;
  if (adaptations[Adaptation::preamble_as_thought] || misplaces_preambles)
    move_preambles_to_thoughts(messages, misplaces_preambles);
  if (adaptations[Adaptation::single_calls]) messages = with_single_calls(messages);
  if (adaptations[Adaptation::one_system_message]) keep_one_system_message(messages);
  if (adaptations[Adaptation::system_as_user]) give_system_message_to_user(messages);
  if (adaptations[Adaptation::alternating_roles]) messages = with_alternating_roles(std::move(messages));
  if (adaptations[Adaptation::escaped_markers]) escape_markers(messages);
  return transcript;
}

}  // namespace hotrow
