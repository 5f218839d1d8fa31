#include "runtime/chat/reply_format.h"

#include "runtime/constraint/schema.h"

namespace hotrow {
namespace {

// A marker as a template writes it.
std::string unmarked(std::string marker) {
  std::erase_if(marker, [](char byte) { return byte == control_start || byte == control_end; });
  return marker;
}

std::string with_marked_controls(std::string_view marker, const Tokenizer& tokenizer) {
  std::string spelled;
  for (const Token token : tokenizer.encode(marker, {.add_special = false})) {
    const size_t found = tokenizer.is_control(token) ? marker.find(tokenizer.piece(token)) : marker.npos;
    if (found == marker.npos) continue;
    spelled.append(marker.substr(0, found)).append(marked_piece(tokenizer, token));
    marker.remove_prefix(found + tokenizer.piece(token).size());
  }
  return spelled.append(marker);
}

CallFormat call_format(const CallSyntax& syntax, std::span<const Tool> tools, const Tokenizer& tokenizer) {
  CallFormat format{.syntax = &syntax};
  const auto spell = [&](std::string_view marker) { return with_marked_controls(marker, tokenizer); };
  const auto& [start, end, name_start, name_end, call_end, key_start, key_end, value_start, value_end, string_flag,
               json_flag, quote] = syntax.markers;
  format.markers = {spell(start),     spell(end),         spell(name_start), spell(name_end),
                    spell(call_end),  spell(key_start),   spell(key_end),    spell(value_start),
                    spell(value_end), spell(string_flag), spell(json_flag),  spell(quote)};
  for (const Tool& tool : tools) {
    const bool needs_types = syntax.style == CallStyle::elements && tool.parameters() != nullptr;
    format.tools[tool.name] = needs_types ? property_types(*tool.parameters()) : ParameterTypes();
  }
  return format;
}

struct ThoughtMarkers {
  std::string_view start, end;
  std::string_view label;  // text that follows the start
};
constexpr ThoughtMarkers thought_markers[] = {{"<think>", "</think>"},
                                              {"[THINK]", "[/THINK]"},
                                              {"<seed:think>", "</seed:think>"},
                                              {"<mm:think>", "</mm:think>"},
                                              {"<|channel>", "<channel|>", "thought"}};

// What a model writes before and after its reasoning.
std::pair<std::string, std::string> thought_frame(const ReplyFormat& format) {
  if (format.has_messages()) {
    const auto& marks = format.messages;
    return {unmarked(marks.reasoning + marks.message), unmarked(marks.end + marks.start)};
  }
  const std::string start(unmarked(format.think_start)), end(unmarked(format.think_end));
  if (start == "<think>") return {start + "\n", "\n" + end + "\n\n"};
  return start == "<|channel>thought" ? std::pair(start + "\n", "\n" + end) : std::pair(start, end);
}

}  // namespace

ReplyFormat reply_format(const TemplateTraits& traits, std::string_view source, const Conversation& conversation,
                         std::string_view prompt, const Tokenizer& tokenizer) {
  const auto spell = [&](std::string_view marker) { return with_marked_controls(marker, tokenizer); };
  const auto uses = [&](std::string_view marker) { return source.find(marker) != source.npos; };
  // A model may write a control token's text in place of the token.
  const auto spellings = [&](std::string_view marker) {
    std::vector<std::string> all = {spell(marker)};
    if (all.front() != marker) all.emplace_back(marker);
    return all;
  };
  const CallSyntax& syntax = *traits.calls;
  ReplyFormat format{.calls = call_format(syntax, conversation.tools(), tokenizer),
                     .call_starts = spellings(syntax.markers.start)};
  if (!syntax.markers.end.empty()) format.call_ends = spellings(syntax.markers.end);
  if (syntax.markers.start == "<|tool_call|>") {  // Granite 3.1 is told of that token, but writes these tags
    format.call_starts.insert(format.call_starts.end(), {"<tool_call>", "<function_call>"});
    format.call_ends = {"</tool_call>", "</function_call>"};
  }
  if (syntax.style == CallStyle::named && uses("[CALL_ID]")) format.calls.id_start = spell("[CALL_ID]");
  if (syntax.style == CallStyle::harmony || syntax.addresses_parts) {
    const bool by_channel = syntax.style == CallStyle::harmony;
    format.messages = {.start = spell("<|start|>") + "assistant",
                       .channel = spell("<|channel|>"),
                       .constrain = spell("<|constrain|>"),
                       .message = spell("<|message|>"),
                       .end = spell(by_channel ? "<|end|>" : "<|eom|>"),
                       .reasoning = by_channel ? spell("<|channel|>analysis") : " to=self",
                       .content = by_channel ? spell("<|channel|>final") : " to=user"};
    return format;
  }
  prompt = jinja::strip(prompt, jinja::Ends::right);
  for (const auto& [start, end, label] : thought_markers) {
    if ((!uses(start) && !uses(end)) || prompt.ends_with(end)) continue;
    format.think_start = spell(start).append(label);
    format.think_end = spell(end);
    format.starts_thinking = prompt.ends_with(std::string(start).append(label));
  }
  return format;
}

Prefill write_prefill(Prefill prefill, const TemplateTraits& traits, ReplyFormat& format, jinja::Text& prompt) {
  const bool can_think = format.has_messages() || !format.think_end.empty();
  if (!can_think) prefill.reasoning.clear();
  if (prefill.content.empty() && prefill.reasoning.empty()) return {};
  format.continues = true;
  if (can_think && (format.starts_thinking || traits.writes_empty_thought || !prefill.reasoning.empty())) {
    const auto [before, after] = thought_frame(format);
    if (!format.starts_thinking) prompt.append(before);
    prompt.append(prefill.reasoning, jinja::Origin::request);
    format.starts_thinking = true;
    if (prefill.content.empty()) return prefill;
    prompt.append(after);
  }
  prompt.append(unmarked(format.messages.content + format.messages.message));
  prompt.append(prefill.content, jinja::Origin::request);
  format.starts_thinking = false;
  format.think_start.clear();
  format.think_end.clear();
  return prefill;
}

}  // namespace hotrow
