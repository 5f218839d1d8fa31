#include "runtime/chat/reply_grammar.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/constraint/constraint.h"
#include "runtime/constraint/schema_rule.h"

namespace hotrow {
namespace {

constexpr uint32_t max_calls = 32;  // in one constrained answer
constexpr size_t id_characters = 9;

bool requires_call(const ChatRequest& request) {
  return request.tool_choice == ToolChoice::required || !request.tool_name.empty();
}

class ReplyGrammar {
 public:
  // Without `follows_loose_schemas`, the arguments of a tool that is not strict are any object.
  ReplyGrammar(const ReplyFormat& format, const Conversation& conversation, const ChatRequest& request,
               bool follows_loose_schemas)
      : format_(format),
        conversation_(conversation),
        request_(request),
        follows_loose_schemas_(follows_loose_schemas) {}

  std::shared_ptr<const Grammar> build() {
    const StateId start = builder_.add_state();
    const bool continues_json = continues_content() && !must_call() && request_.response_schema != nullptr;
    const StateId answer = continues_content() && !continues_json ? start : after_reasoning(start);
    if (!format_.tools.empty()) add_calls(answer);
    if (!must_call()) add_content(answer);
    auto grammar = builder_.finish(start, continues_json ? conversation_.prefill().content : "");
    if (!continues_json || can_go_on(grammar)) return grammar;
    throw UsageError("the last message is the assistant's, and is not the start of JSON that the schema allows",
                     "end with a message from the user, or start the JSON with the schema's first property");
  }

 private:
  bool continues_content() const { return format_.continues && !format_.starts_thinking; }
  bool is_harmony() const { return format_.style == CallStyle::harmony; }
  bool must_call() const { return requires_call(request_); }
  StateId after(StateId from, std::string_view text) { return builder_.after_text(from, text); }

  // Around calls. Given more, a model that would rather not call writes white space for as long as it may.
  StateId after_blank(StateId from) {
    const StateId to = builder_.after_optional(from, "\n");
    builder_.read(from, ' ', ' ', to);
    return to;
  }

  StateId after_any(StateId from, std::span<const std::string> texts) {
    const StateId to = builder_.add_state();
    for (const std::string& text : texts) builder_.skip(after(from, text), to);
    return to;
  }

  // Any text up to and including the first of `markers`. Each state stands for the start of one that was just read.
  StateId after_text_until(StateId from, std::span<const std::string> markers, bool may_end) {
    const StateId found = builder_.add_state();
    std::map<std::string, StateId> states;
    for (const std::string& marker : markers) {
      states[marker] = found;
      for (size_t size = 0; size < marker.size(); ++size) {
        if (!states.contains(marker.substr(0, size))) states[marker.substr(0, size)] = builder_.add_state();
      }
    }
    builder_.skip(from, states[""]);
    for (const auto& [matched, state] : states) {
      if (state == found) continue;
      if (may_end) builder_.skip(state, Grammar::end);
      for (int byte = 0; byte < 256; ++byte) {
        std::string text = matched + static_cast<char>(byte);
        while (!states.contains(text)) text.erase(0, 1);
        builder_.read(state, byte, byte, states[text]);
      }
    }
    return found;
  }

  void add_any_text(StateId from) {
    builder_.read(from, 0, 255, from);
    builder_.skip(from, Grammar::end);
  }

  StateId after_reasoning(StateId start) {
    const StateId answer = builder_.add_state();
    if (is_harmony()) {
      const auto& marks = format_.harmony;
      const StateId thought =
          format_.starts_thinking ? start : after(start, marks.channel + "analysis" + marks.message);
      builder_.skip(after(after_text_until(thought, {&marks.end, 1}, false), marks.start + "assistant"), answer);
      if (!format_.starts_thinking) builder_.skip(start, answer);
      return answer;
    }
    if (!format_.think_end.empty()) {
      const StateId thought = format_.starts_thinking ? start : after(after_blank(start), format_.think_start);
      builder_.skip(builder_.after_optional(after_text_until(thought, {&format_.think_end, 1}, false), "\n"), answer);
    }
    if (!format_.starts_thinking) builder_.skip(start, answer);
    return must_call() ? after_blank(answer) : syntax_.after_space(answer);
  }

  void add_content(StateId from) {
    if (is_harmony() && !continues_content())
      from = after(from, format_.harmony.channel + "final" + format_.harmony.message);
    if (request_.response_schema != nullptr) {
      const StateId rule = add_schema_rule(syntax_, *request_.response_schema);
      builder_.require_satisfiable(rule, "the schema");
      return builder_.call(from, rule, Grammar::end);
    }
    if (is_harmony()) return add_any_text(from);
    if (format_.style != CallStyle::bare) {
      return builder_.skip(after_text_until(from, format_.call_starts, true), after_call_start_);
    }
    if (continues_content()) {
      builder_.skip(from, Grammar::end);
      from = syntax_.after_space(from);
    }
    const StateId rest = builder_.add_state();  // of a text that does not start as a call would
    builder_.read(from, '!', '{' - 1, rest);
    builder_.read(from, '{' + 1, static_cast<uint8_t>(control_start) - 1, rest);
    add_any_text(rest);
  }

  StateId any_object_rule() {
    if (any_object_ == Grammar::end) any_object_ = add_schema_rule(syntax_, OrderedJson::object(), Types::object);
    return any_object_;
  }

  // The schema of a tool that is not strict is followed as far as it can be, and only for a call that is required.
  StateId arguments_rule(const Tool& tool) {
    static const OrderedJson none = parse_ordered_json(R"({"properties": {}})", "");
    if (tool.parameters() == nullptr) return add_schema_rule(syntax_, none, Types::object);
    if (!tool.strict && !follows_loose_schemas_) return any_object_rule();
    try {
      if (tool.strict) return add_schema_rule(syntax_, *tool.parameters(), Types::object);
      return loose_rules_.emplace_back(add_schema_rule(syntax_, *tool.parameters(), Types::object, Strictness::loose));
    } catch (const UsageError& error) {
      if (!tool.strict) return any_object_rule();
      throw UsageError(fmt::format("the tool {}: {}", tool.name, error.what()), error.fix());
    }
  }

  // What comes between a call's start and its arguments.
  StateId after_name(StateId from, const std::string& name) {
    if (is_harmony()) {
      const auto& marks = format_.harmony;
      const std::string channel = marks.channel + "commentary", recipient = " to=functions." + name;
      const StateId type = builder_.add_state();
      for (const std::string& header : {channel + recipient, recipient + channel}) {
        builder_.skip(after(from, header + ' '), type);
      }
      return after(builder_.after_optional(type, marks.constrain), "json" + marks.message);
    }
    if (format_.style != CallStyle::named) {
      const char* key = format_.style == CallStyle::bare ? "parameters" : "arguments";
      return syntax_.after_key(after(from, fmt::format(R"({{"name": "{}", )", name)), key);
    }
    StateId state = after(from, name + format_.id_start);
    for (size_t i = 0; i < id_characters && !format_.id_start.empty(); ++i) {
      const StateId next = builder_.add_state();
      for (const char* range : {"09", "AZ", "az"}) builder_.read(state, range[0], range[1], next);
      state = next;
    }
    return after(state, format_.arguments_start);
  }

  StateId call_rule() {
    const StateId rule = builder_.add_state();
    const bool is_object = !is_harmony() && format_.style != CallStyle::named;
    for (const Tool& tool : conversation_.tools()) {
      if (!request_.tool_name.empty() && tool.name != request_.tool_name) continue;
      const StateId written = builder_.after_call(after_name(rule, tool.name), arguments_rule(tool));
      builder_.skip(after(written, is_object ? "}" : ""), Grammar::end);
    }
    const std::vector<bool> is_satisfiable = builder_.states_that_can_end();
    for (const StateId loose : loose_rules_) {
      if (!is_satisfiable[loose]) builder_.skip(loose, any_object_rule());
    }
    builder_.require_satisfiable(rule, "the parameters of any tool");
    return rule;
  }

  void add_calls(StateId from) {
    const CallStyle style = format_.style;
    after_call_start_ = builder_.add_state();
    if (continues_content()) {
      from = is_harmony() ? after(from, format_.harmony.end + format_.harmony.start + "assistant") : after_blank(from);
    }
    builder_.skip(after_any(from, format_.call_starts), after_call_start_);
    if (style == CallStyle::bare) builder_.skip(from, after_call_start_);
    StateId first = after_call_start_;
    if (style == CallStyle::tagged || style == CallStyle::listed) first = after_blank(first);
    if (style == CallStyle::listed) first = after_blank(after(first, "["));

    StateId done = builder_.after_call(first, call_rule());
    if (style == CallStyle::tagged) done = after_any(after_blank(done), format_.call_ends);
    builder_.skip(style == CallStyle::listed ? after(after_blank(done), "]") : done, Grammar::end);

    // Llama's and gpt-oss's templates take back only one call in a turn.
    if (!request_.parallel_tool_calls || !request_.tool_name.empty() || style == CallStyle::bare || is_harmony())
      return;
    if (style == CallStyle::listed) {
      builder_.skip(after_blank(after(done, ",")), first, max_calls - 1);
    } else {
      builder_.skip(after_any(after_blank(done), format_.call_starts), after_call_start_, max_calls - 1);
    }
  }

  const ReplyFormat& format_;
  const Conversation& conversation_;
  const ChatRequest& request_;
  bool follows_loose_schemas_;
  GrammarBuilder builder_;
  JsonSyntax syntax_{builder_};
  StateId after_call_start_ = Grammar::end, any_object_ = Grammar::end;
  std::vector<StateId> loose_rules_;
};

}  // namespace

std::shared_ptr<const Grammar> reply_grammar(const ReplyFormat& format, const Conversation& conversation,
                                             const ChatRequest& request) {
  const std::span<const Tool> tools = conversation.tools();
  const bool limits_calls = requires_call(request) || !request.parallel_tool_calls ||
                            std::any_of(tools.begin(), tools.end(), [](const Tool& tool) { return tool.strict; });
  if (request.response_schema == nullptr && (tools.empty() || !limits_calls)) return nullptr;
  try {
    return ReplyGrammar(format, conversation, request, requires_call(request)).build();
  } catch (const UsageError&) {
    if (!requires_call(request)) throw;
  }
  return ReplyGrammar(format, conversation, request, false).build();  // the loose schemas may have been too large
}

}  // namespace hotrow
