#include "runtime/chat/chat_template.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"
#include "runtime/chat/fitting.h"
#include "runtime/chat/jinja/template.h"
#include "runtime/chat/openai_format.h"
#include "runtime/chat/prompt_encoder.h"
#include "runtime/chat/reply_grammar.h"
#include "runtime/chat/template_source.h"
#include "runtime/model/model.h"

namespace hotrow {
namespace {

// Conversations that show what a template does with each part.
constexpr auto system_probe = R"([{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}])";
constexpr auto plain_probe = R"([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"}])";
constexpr auto call_probe = R"([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [
    {"id": "abcdefghi", "type": "function", "function": {"name": "probe", "arguments": {"text": "probe_call"}}}]},
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "probe", "content": "Done"}])";
constexpr auto probe_tools = R"([{"type": "function", "function": {"name": "probe", "description": "probe_tool",
    "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "Any text"}},
    "required": ["text"]}}}])";

// The names by which templates take tools. The second is SmolLM3's, for calls in <tool_call> tags.
constexpr std::string_view tools_variables[] = {"tools", "xml_tools"};

constexpr std::string_view lfm2_call_start = "<|tool_call_start|>";

// From the least to the most.
constexpr std::string_view effort_levels[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

bool has(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

// One template, and what trying it has shown.
class ProbedTemplate {
 public:
  ProbedTemplate(std::string_view source, const std::string& origin, const TemplateSource& documents,
                 const Tokenizer& tokenizer)
      : source_(without_bom(source)), template_(source_, origin), special_tokens_(documents.special_tokens) {
    const std::string with_system = probe(system_probe), plain = probe(plain_probe);
    const std::string with_tools = find_tools_variable(), with_call = probe(call_probe, probe_tools);
    traits_.shows_calls = has(with_call, "probe_call");
    traits_.knows_developer = has(source_, "'developer'") || has(source_, "\"developer\"");
    shows_tools_ = has(with_tools, "probe_tool");
    const CallSyntax* syntax = shows_tools_ ? recognize_call_syntax(with_tools + with_call) : nullptr;
    // The earlier LFM2 templates list tools, and leave it to the model to know how they are called.
    if (shows_tools_ && syntax == nullptr && tokenizer.find(lfm2_call_start))
      syntax = recognize_call_syntax(lfm2_call_start);
    traits_.knows_tools = syntax != nullptr;
    if (traits_.knows_tools) traits_.calls = syntax;
    traits_.writes_empty_thought = writes_empty_thought();
    known_text_ = source_ + with_system + plain + with_tools + with_call;
    known_text_.append(traits_.calls->markers.start).append(traits_.calls->markers.end);
    if (!traits_.knows_tools) known_text_ += tool_instructions;
    for (size_t level = 0; level < std::size(effort_levels) && has(source_, "reasoning_effort"); ++level) {
      jinja::Dict variables;
      variables.set("reasoning_effort", jinja::Text(effort_levels[level]));
      if (!probe(plain_probe, "[]", variables).empty()) accepted_efforts_.push_back(level);
    }
  }

  const std::string& source() const { return source_; }
  const std::string& known_text() const { return known_text_; }

  std::string describe_tools() const {
    if (traits_.knows_tools)
      return fmt::format("the template's own prompt; calls are read in {}'s format", traits_.calls->family);
    return fmt::format("hotrow's own prompt, since {}",
                       shows_tools_ ? "it cannot read this template's calls" : "the template has none");
  }

  Rendering render(const Conversation& conversation, const ChatRequest& request) const {
    jinja::Dict variables;
    if (!request.reasoning_effort.empty()) {
      variables.set("reasoning_effort", jinja::Text(nearest_effort(request.reasoning_effort), jinja::Origin::request));
      variables.set("enable_thinking", jinja::Value::boolean(request.reasoning_effort != "none"));
    }
    for (const auto& [name, value] : conversation.variables()) variables.set(name, value);
    const std::time_t now = request.now.value_or(std::time(nullptr));
    return render_fitted(conversation.transcript(), traits_,
                         [&](const Transcript& transcript) { return render(transcript, variables, now); });
  }

 private:
  jinja::Text render(const Transcript& transcript, const jinja::Dict& variables, std::time_t now) const {
    jinja::Dict all;
    for (const auto& [name, token] : special_tokens_) all.set(name, jinja::Text(token));
    all.set("documents", jinja::None());
    all.set("add_generation_prompt", jinja::Value::boolean(true));
    for (const auto& [name, value] : variables) all.set(name, value);
    jinja::List messages;
    for (const jinja::Dict& message : transcript.messages) messages.add(message);
    all.set("messages", std::move(messages));
    all.set("tools", jinja::None());
    if (!transcript.tools.is<jinja::None>()) all.set(tools_variable_, transcript.tools);
    return template_.render(all, now);
  }

  // Empty if the template refuses.
  std::string probe(const Transcript& transcript, const jinja::Dict& variables) const {
    try {
      return std::string(render(transcript, variables, 0).bytes());
    } catch (const UsageError&) {
      return {};
    }
  }

  std::string probe(const char* messages, const char* tools = "[]", const jinja::Dict& variables = {}) const {
    const ChatRequest request{.messages = read_openai_messages(parse_ordered_json(messages, "a probe")),
                              .tools = read_openai_tools(parse_ordered_json(tools, "a probe"))};
    return probe(Conversation(request).transcript(), variables);
  }

  // Returns what the template makes of a tool, under the first name by which it takes tools.
  std::string find_tools_variable() {
    for (const std::string_view name : tools_variables) {
      tools_variable_ = name;
      std::string shown = probe(plain_probe, probe_tools);
      if (has(shown, "probe_tool")) return shown;
    }
    tools_variable_ = tools_variables[0];
    return probe(plain_probe, probe_tools);
  }

  bool writes_empty_thought() const {
    jinja::Dict variables;
    variables.set("add_generation_prompt", jinja::Value::boolean(false));
    const std::string text = probe(
        {{make_message("user", jinja::Text("Hi")), make_message("assistant", jinja::Text("probe_answer"))}}, variables);
    const std::string_view before = std::string_view(text).substr(0, text.find("probe_answer"));
    return jinja::strip(before, jinja::Ends::right).ends_with("</think>");
  }

  std::string_view nearest_effort(std::string_view effort) const {
    const auto* known = std::find(std::begin(effort_levels), std::end(effort_levels), effort);
    if (known == std::end(effort_levels) || accepted_efforts_.empty()) return effort;
    const auto distance = [&](size_t level) { return std::abs(&effort_levels[level] - known); };
    return effort_levels[*std::min_element(accepted_efforts_.rbegin(), accepted_efforts_.rend(),
                                           [&](size_t a, size_t b) { return distance(a) < distance(b); })];
  }

  std::string source_;
  jinja::Template template_;
  std::map<std::string, std::string> special_tokens_;
  std::string_view tools_variable_ = tools_variables[0];
  TemplateTraits traits_;
  bool shows_tools_ = false;
  std::string known_text_;
  std::vector<size_t> accepted_efforts_;  // indices of effort_levels
};

// Of the messages that a template must show. Each counts as a few bytes more, for its frame.
size_t shown_bytes(std::span<const Message> messages) {
  constexpr size_t frame_bytes = 16;
  size_t bytes = 0;
  for (const Message& message : messages) {
    bytes += frame_bytes + (message.content ? message.content->size() : 0);
    for (const PastCall& call : message.calls) bytes += frame_bytes + dump_spaced(call.arguments).size();
  }
  return bytes;
}

// The usual one, and then any that is for tools.
std::vector<ProbedTemplate> read_probed_templates(const Model& model, const Tokenizer& tokenizer, const Path& file) {
  const TemplateSource source = find_templates(model.documents, model.path);
  const auto named = [&](const std::string& name) {
    const auto found = source.templates.find(name);
    return found != source.templates.end() ? found->second : "";
  };
  const bool is_file = !file.empty() && (exists(file) || !source.templates.contains(file));
  const std::string origin = is_file ? file.filename().string() : fmt::format("the chat template of {}", model.name);
  const std::vector<std::string> texts = is_file        ? std::vector{read_file(file, 1 * MiB)}
                                         : file.empty() ? std::vector{named("default"), named("tool_use")}
                                                        : std::vector{named(file)};
  std::vector<ProbedTemplate> templates;
  for (const std::string& text : texts) {
    if (!text.empty()) templates.emplace_back(text, origin, source, tokenizer);
  }
  if (!templates.empty()) return templates;
  const Path& owner = is_file ? file : model.path;
  if (!is_file && !source.templates.empty()) {
    throw Error(
        fmt::format("{} has no default chat template", owner.string()),
        fmt::format("name one of its others, as in --chat-template {}", printable(source.templates.begin()->first)));
  }
  throw Error(fmt::format("{} has no chat template", owner.string()),
              "use an instruction-tuned model, or give a Jinja template with --chat-template FILE");
}

}  // namespace

struct ChatTemplate::State {
  State(std::vector<ProbedTemplate> all, const Tokenizer& vocabulary)
      : tokenizer(vocabulary),
        templates(std::move(all)),
        encoder(vocabulary, templates.front().known_text() + templates.back().known_text()) {}

  const Tokenizer& tokenizer;
  std::vector<ProbedTemplate> templates;
  PromptEncoder encoder;
};

ChatTemplate::ChatTemplate(const Model& model, const Tokenizer& tokenizer, const Path& file)
    : state_(std::make_shared<State>(read_probed_templates(model, tokenizer, file), tokenizer)) {}

const std::string& ChatTemplate::source() const { return state_->templates.front().source(); }

std::string ChatTemplate::describe_tools() const { return state_->templates.back().describe_tools(); }

ChatPrompt ChatTemplate::prepare(const ChatRequest& request) const {
  if (request.context) state_->tokenizer.require_room(shown_bytes(request.messages), *request.context);
  const Conversation conversation(request);
  const ProbedTemplate& chosen = conversation.tools().empty() ? state_->templates.front() : state_->templates.back();
  auto [text, traits] = chosen.render(conversation, request);
  ReplyFormat format = reply_format(traits, chosen.source(), conversation, text.bytes(), state_->tokenizer);
  const Prefill prefill = write_prefill(conversation.prefill(), traits, format, text);
  return {.text = std::string(text.bytes()),
          .tokens = state_->encoder.encode(text, request.context),
          .grammar = reply_grammar(format, conversation, request, state_->tokenizer),
          .format = std::make_shared<ReplyFormat>(std::move(format)),
          .prefill = prefill,
          .has_schema = request.constrains_content()};
}

}  // namespace hotrow
