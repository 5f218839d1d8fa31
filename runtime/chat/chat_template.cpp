#include "runtime/chat/chat_template.h"

#include <fmt/core.h>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"
#include "runtime/chat/jinja/template.h"
#include "runtime/chat/prompt_encoder.h"
#include "runtime/chat/reply_format.h"
#include "runtime/chat/template_source.h"
#include "runtime/model/model.h"

namespace hotrow {
namespace {

// Conversations that show what a template does with each part.
constexpr auto system_probe = R"([{"role": "system", "content": "probe_system"}, {"role": "user", "content": "Hi"}])";
constexpr auto plain_probe = R"([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"}])";
constexpr auto call_probe = R"([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [
    {"id": "abcdefghi", "type": "function", "function": {"name": "probe", "arguments": {"text": "probe_call"}}}]},
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "probe", "content": "Done"}])";
constexpr auto probe_tools = R"([{"type": "function", "function": {"name": "probe", "description": "probe_tool",
    "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "Any text"}},
    "required": ["text"]}}}])";

bool has(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

// One template, and what trying it has shown.
class Dialect {
 public:
  Dialect(std::string_view source, const std::string& origin, const TemplateSource& documents)
      : source_(without_bom(source)), template_(source_, origin), special_tokens_(documents.special_tokens) {
    const std::string with_system = probe(system_probe, ""), plain = probe(plain_probe, "");
    const std::string with_tools = probe(plain_probe, probe_tools), with_call = probe(call_probe, probe_tools);
    traits_.shows_system = has(with_system, "probe_system");
    traits_.shows_calls = has(with_call, "probe_call");
    traits_.knows_developer = has(source_, "'developer'") || has(source_, "\"developer\"");
    traits_.knows_tools = has(with_tools, "probe_tool") && recognize_calls(with_tools + with_call);
    known_text_ = source_ + with_system + plain + with_tools + with_call;
    if (!traits_.knows_tools) known_text_ += tool_instructions;
  }

  const std::string& source() const { return source_; }
  const TemplateTraits& traits() const { return traits_; }
  const std::string& known_text() const { return known_text_; }

  // Templates disagree on whether a message that only calls a tool has content.
  jinja::Text render(const Conversation& conversation, std::time_t now) const {
    try {
      return template_.render(variables(conversation, traits_, false), now);
    } catch (const UsageError&) {
      if (!conversation.has_message_without_content()) throw;
    }
    return template_.render(variables(conversation, traits_, true), now);
  }

 private:
  jinja::Dict variables(const Conversation& conversation, const TemplateTraits& traits, bool fill_content) const {
    jinja::Dict all = conversation.variables(traits, fill_content);
    for (const auto& [name, token] : special_tokens_) {
      if (all.find(name) == nullptr) all.set(name, jinja::Text(token));
    }
    return all;
  }

  // Empty if the template refuses.
  std::string probe(const char* messages, const char* tools) const {
    try {
      return std::string(template_.render(variables(Conversation({messages, tools}), {}, false), 0).bytes());
    } catch (const UsageError&) {
      return {};
    }
  }

  // Whether `shown` has calls in a style that ReplyParser reads.
  bool recognize_calls(std::string_view shown) {
    const auto recognize = [&](bool seen, CallStyle style, std::string_view call_start) {
      if (seen) std::tie(traits_.style, traits_.call_start) = std::pair(style, call_start);
      return seen;
    };
    return recognize(has(shown, "<|channel|>") && has(shown, "to=functions."), CallStyle::harmony, "") ||
           recognize(has(shown, "[TOOL_CALLS]"), has(shown, "[ARGS]") ? CallStyle::named : CallStyle::listed,
                     "[TOOL_CALLS]") ||
           recognize(has(shown, "<|tool_call|> followed by a JSON list"), CallStyle::listed, "<|tool_call|>") ||
           recognize(has(shown, R"({"name": "probe", "parameters": {"text")"), CallStyle::bare, "<|python_tag|>") ||
           recognize(has(shown, "</tool_call>") && !has(shown, "<tool_calls>") && has(shown, "\"arguments\":"),
                     CallStyle::tagged, "<tool_call>");
  }

  std::string source_;
  jinja::Template template_;
  std::map<std::string, std::string> special_tokens_;
  TemplateTraits traits_;
  std::string known_text_;
};

// The usual one, and then any that is for tools.
std::vector<Dialect> read_dialects(const Model& model, const Path& file) {
  TemplateSource source = find_template(model.documents, model.path);
  std::string origin = fmt::format("the chat template of {}", model.name);
  if (!file.empty()) {
    source.usual = read_file(file, 1 * MiB);
    source.with_tools.clear();
    origin = file.filename().string();
  }
  if (source.usual.empty()) {
    throw Error(fmt::format("{} has no chat template", (file.empty() ? model.path : file).string()),
                "use an instruction-tuned model, or give a Jinja template with --chat-template FILE");
  }
  std::vector<Dialect> dialects;
  for (const std::string* text : {&source.usual, &source.with_tools}) {
    if (!text->empty()) dialects.emplace_back(*text, origin, source);
  }
  return dialects;
}

}  // namespace

struct ChatTemplate::State {
  State(std::vector<Dialect> all, const Tokenizer& vocabulary)
      : tokenizer(vocabulary),
        dialects(std::move(all)),
        encoder(vocabulary, dialects.front().known_text() + dialects.back().known_text()) {}

  const Tokenizer& tokenizer;
  std::vector<Dialect> dialects;
  PromptEncoder encoder;
};

ChatTemplate::ChatTemplate(const Model& model, const Tokenizer& tokenizer, const Path& file)
    : state_(std::make_shared<State>(read_dialects(model, file), tokenizer)) {}

ChatPrompt ChatTemplate::prepare(const ChatRequest& request) const {
  const Conversation conversation(request);
  if (request.context) state_->tokenizer.require_room(request.messages.size(), *request.context);
  const Dialect& dialect = conversation.tools().empty() ? state_->dialects.front() : state_->dialects.back();
  const jinja::Text text = dialect.render(conversation, request.now.value_or(std::time(nullptr)));
  const auto format = std::make_shared<ReplyFormat>(
      reply_format(dialect.traits(), dialect.source(), conversation, text.bytes(), state_->tokenizer));
  return {std::string(text.bytes()), state_->encoder.encode(text, request.context),
          reply_grammar(*format, conversation, request), format};
}

}  // namespace hotrow
