#include "runtime/chat/reply_format.h"

#include "runtime/constraint/grammar.h"

namespace hotrow {
namespace {

// A marker as a template writes it.
std::string unmarked(std::string marker) {
  std::erase_if(marker, [](char byte) { return byte == control_start || byte == control_end; });
  return marker;
}

struct ThoughtMarkers {
  std::string_view start, end;
  std::string_view label;  // text that follows the start
};
constexpr ThoughtMarkers thought_markers[] = {
    {"<think>", "</think>"}, {"[THINK]", "[/THINK]"}, {"<|channel>", "<channel|>", "thought"}};

// What a model writes before and after its reasoning.
std::pair<std::string, std::string> thought_frame(const ReplyFormat& format) {
  if (format.style == CallStyle::harmony) {
    return {"<|channel|>analysis<|message|>", "<|end|><|start|>assistant"};
  }
  const std::string start(unmarked(format.think_start)), end(unmarked(format.think_end));
  if (start == "<think>") return {start + "\n", "\n" + end + "\n\n"};
  return start == "<|channel>thought" ? std::pair(start + "\n", "\n" + end) : std::pair(start, end);
}

}  // namespace

ReplyFormat reply_format(const TemplateTraits& traits, std::string_view source, const Conversation& conversation,
                         std::string_view prompt, const Tokenizer& tokenizer) {
  const auto spell = [&](std::string_view marker) {
    const std::optional<Token> token = tokenizer.find(marker);
    return token && tokenizer.is_control(*token) ? marked_piece(tokenizer, *token) : std::string(marker);
  };
  const auto uses = [&](std::string_view marker) { return source.find(marker) != source.npos; };
  // A model may write a control token's text in place of the token.
  const auto spellings = [&](std::string_view marker) {
    std::vector<std::string> all = {spell(marker)};
    if (all.front() != marker) all.emplace_back(marker);
    return all;
  };
  ReplyFormat format{.style = traits.style, .call_starts = spellings(traits.call_start)};
  for (const Tool& tool : conversation.tools()) format.tools.insert(tool.name);
  if (traits.style == CallStyle::tagged) format.call_ends = spellings("</tool_call>");
  if (traits.style == CallStyle::bare) format.call_ends = {";"};
  if (traits.call_start == "<|tool_call|>") {  // Granite 3.1 is told of that token, but writes these tags
    format.call_starts.insert(format.call_starts.end(), {"<tool_call>", "<function_call>"});
    format.call_ends = {"</tool_call>", "</function_call>"};
  }
  if (traits.style == CallStyle::named) {
    format.id_start = uses("[CALL_ID]") ? spell("[CALL_ID]") : "";
    format.arguments_start = spell("[ARGS]");
  }
  if (traits.style == CallStyle::harmony) {
    format.harmony = {spell("<|start|>"), spell("<|channel|>"), spell("<|constrain|>"), spell("<|message|>"),
                      spell("<|end|>")};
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
  const bool is_harmony = format.style == CallStyle::harmony, can_think = is_harmony || !format.think_end.empty();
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
  if (is_harmony) prompt.append("<|channel|>final<|message|>");
  prompt.append(prefill.content, jinja::Origin::request);
  format.starts_thinking = false;
  format.think_start.clear();
  format.think_end.clear();
  return prefill;
}

}  // namespace hotrow
