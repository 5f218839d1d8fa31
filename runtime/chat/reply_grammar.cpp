#include "runtime/chat/reply_grammar.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/constraint/constraint.h"
#include "runtime/constraint/gbnf.h"
#include "runtime/constraint/schema_rule.h"

namespace hotrow {
namespace {

constexpr uint32_t max_calls = 32;  // in one constrained answer
constexpr size_t id_characters = 9;

bool requires_call(const ChatRequest& request) {
  return request.tool_choice == ToolChoice::required || !request.tool_name.empty();
}

std::optional<MemberSyntax> member_syntax(const CallFormat& format) {
  if (format.style() == CallStyle::python)
    return MemberSyntax{
        .open = "(", .separator = ", ", .close = ")", .name = {.open = "", .close = "=", .escapes = false}};
  if (format.style() != CallStyle::elements) return std::nullopt;
  const CallMarkers<std::string>& markers = format.markers;
  const std::string pad = format.syntax->pads_values ? "\n" : "";
  const auto opening = [&](const std::string& flag) { return (flag.empty() ? markers.value_start : ' ' + flag) + pad; };
  return MemberSyntax{
      .close = markers.call_end.empty() ? markers.end : markers.call_end,
      .name = {.open = markers.key_start, .close = markers.key_end, .escapes = false},
      .string = Quotes{.open = opening(markers.string_flag), .close = pad + markers.value_end, .escapes = false},
      .value_open = opening(markers.json_flag),
      .value_close = pad + markers.value_end,
      .breaks_lines = true};
}

class ReplyGrammar {
 public:
  // Without `follows_loose_schemas`, the arguments of a tool that is not strict are any object.
  ReplyGrammar(const ReplyFormat& format, const Conversation& conversation, const ChatRequest& request,
               const Tokenizer& tokenizer, bool follows_loose_schemas)
      : format_(format),
        conversation_(conversation),
        request_(request),
        tokenizer_(tokenizer),
        follows_loose_schemas_(follows_loose_schemas) {}

  std::shared_ptr<const Grammar> build() {
    const StateId start = builder_.add_state();
    const bool continues_json = continues_content() && !must_call() && request_.constrains_content();
    const StateId answer = continues_content() && !continues_json ? start : after_reasoning(start);
    if (has_tools()) add_calls(answer);
    if (!must_call()) add_content(answer);
    auto grammar = builder_.finish(start, continues_json ? conversation_.prefill().content : "");
    if (!continues_json || can_go_on(grammar)) return grammar;
    throw UsageError("the last message is the assistant's, and is not the start of what the schema or grammar allows",
                     "end with a message from the user, or start the JSON with the schema's first property");
  }

 private:
  bool continues_content() const { return format_.continues && !format_.starts_thinking; }
  const CallSyntax& syntax() const { return *format_.calls.syntax; }
  const CallMarkers<std::string>& markers() const { return format_.calls.markers; }
  CallStyle style() const { return syntax().style; }
  bool has_tools() const { return !format_.calls.tools.empty(); }
  bool is_harmony() const { return style() == CallStyle::harmony; }
  // In an object that also has the name.
  bool wraps_arguments() const {
    return style() == CallStyle::tagged || style() == CallStyle::bare || style() == CallStyle::listed;
  }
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

  // Any text up to and including the first marker, which leads to its own state. Each state in between stands for the
  // start of a marker that was just read.
  void add_text_until(StateId from, const std::map<std::string, StateId>& markers, bool may_end) {
    std::map<std::string, StateId> states = markers;
    for (const auto& [marker, found] : markers) {
      for (size_t size = 0; size < marker.size(); ++size) {
        if (!states.contains(marker.substr(0, size))) states[marker.substr(0, size)] = builder_.add_state();
      }
    }
    builder_.skip(from, states[""]);
    for (const auto& [matched, state] : states) {
      if (markers.contains(matched)) continue;
      if (may_end) builder_.skip(state, Grammar::end);
      for (int byte = 0; byte < 256; ++byte) {
        std::string text = matched + static_cast<char>(byte);
        while (!states.contains(text)) text.erase(0, 1);
        builder_.read(state, byte, byte, states[text]);
      }
    }
  }

  // Those at which the parser would begin a call.
  std::map<std::string, StateId> call_markers() const {
    std::map<std::string, StateId> markers;
    if (!has_tools() || style() == CallStyle::bare || is_harmony()) return markers;
    for (const std::string& start : format_.call_starts) markers[start] = after_call_start_;
    return markers;
  }

  void add_any_text(StateId from) {
    builder_.read(from, 0, 255, from);
    builder_.skip(from, Grammar::end);
  }

  StateId after_reasoning(StateId start) {
    const StateId answer = builder_.add_state(), closed = builder_.add_state();
    if (!format_.starts_thinking) builder_.skip(start, answer);
    if (format_.has_messages()) {
      const auto& marks = format_.messages;
      const StateId thought = format_.starts_thinking ? start : after(start, marks.reasoning + marks.message);
      add_text_until(thought, {{marks.end, closed}}, false);
      builder_.skip(after(closed, marks.start), answer);
      return answer;
    }
    if (!format_.think_end.empty()) {
      std::map<std::string, StateId> ends = call_markers();
      ends[format_.think_end] = closed;
      add_text_until(format_.starts_thinking ? start : after(after_blank(start), format_.think_start), ends, false);
      const StateId broken = builder_.after_optional(closed, "\n");
      builder_.skip(request_.grammar.empty() ? broken : builder_.after_optional(broken, "\n"), answer);
    }
    if (!request_.grammar.empty()) return answer;  // which decides on white space too
    return must_call() ? after_blank(answer) : syntax_.after_space(answer);
  }

  void add_content(StateId from) {
    if (format_.has_messages() && !continues_content())
      from = after(from, format_.messages.content + format_.messages.message);
    if (request_.response_schema != nullptr) {
      const StateId rule = add_schema_rule(syntax_, *request_.response_schema, Types::all,
                                           request_.has_loose_schema ? Strictness::loose : Strictness::strict);
      builder_.require_satisfiable(rule, "the schema");
      return builder_.call(from, rule, Grammar::end);
    }
    if (!request_.grammar.empty()) return add_gbnf(builder_, request_.grammar, tokenizer_, from);
    if (is_harmony()) return add_any_text(from);
    if (style() != CallStyle::bare) return add_text_until(from, call_markers(), true);
    if (continues_content()) {
      builder_.skip(from, Grammar::end);
      from = syntax_.after_space(from);
    }
    const StateId rest = builder_.add_state();  // of a text that does not start as a call would
    builder_.read(from, '!', '{' - 1, rest);
    builder_.read(from, '{' + 1, static_cast<uint8_t>(control_start) - 1, rest);
    add_any_text(rest);
  }

  // With what closes the call, in the styles that are not JSON.
  StateId object_rule(const OrderedJson& schema, Strictness strictness = Strictness::strict) {
    if (members_) return add_members_rule(syntax_, schema, *members_, strictness);
    return add_schema_rule(style() == CallStyle::braces ? braces_ : syntax_, schema, Types::object, strictness);
  }

  StateId any_object_rule() {
    if (any_object_ == Grammar::end) any_object_ = object_rule(OrderedJson::object());
    return any_object_;
  }

  // The schema of a tool that is not strict is followed as far as it can be, and only for a call that is required.
  StateId arguments_rule(const Tool& tool) {
    static const OrderedJson none = parse_ordered_json(R"({"properties": {}})", "");
    if (tool.parameters() == nullptr) return object_rule(none);
    if (!tool.strict && !follows_loose_schemas_) return any_object_rule();
    try {
      if (tool.strict) return object_rule(*tool.parameters());
      return loose_rules_.emplace_back(object_rule(*tool.parameters(), Strictness::loose));
    } catch (const UsageError& error) {
      if (!tool.strict) return any_object_rule();
      throw UsageError(fmt::format("the tool {}: {}", tool.name, error.what()), error.fix());
    }
  }

  // What comes between a call's start and its arguments.
  StateId after_name(StateId from, const std::string& name) {
    if (is_harmony()) {
      const auto& marks = format_.messages;
      const std::string channel = marks.channel + "commentary", recipient = " to=functions." + name;
      const StateId type = builder_.add_state();
      for (const std::string& header : {channel + recipient, recipient + channel}) {
        builder_.skip(after(from, header + ' '), type);
      }
      return after(builder_.after_optional(type, marks.constrain), "json" + marks.message);
    }
    if (wraps_arguments()) {
      const char* key = style() == CallStyle::bare ? "parameters" : "arguments";
      return syntax_.after_key(after(from, fmt::format(R"({{"name": "{}", )", name)), key);
    }
    StateId state = after(from, markers().name_start + name + format_.calls.id_start);
    for (size_t i = 0; i < id_characters && !format_.calls.id_start.empty(); ++i) {
      const StateId next = builder_.add_state();
      for (const char* range : {"09", "AZ", "az"}) builder_.read(state, range[0], range[1], next);
      state = next;
    }
    return after(state, markers().name_end);
  }

  StateId call_rule() {
    const StateId rule = builder_.add_state();
    for (const Tool& tool : conversation_.tools()) {
      if (!request_.tool_name.empty() && tool.name != request_.tool_name) continue;
      const StateId written = builder_.after_call(after_name(rule, tool.name), arguments_rule(tool));
      builder_.skip(after(written, wraps_arguments() ? "}" : ""), Grammar::end);
    }
    const std::vector<bool> is_satisfiable = builder_.states_that_can_end();
    for (const StateId loose : loose_rules_) {
      if (!is_satisfiable[loose]) builder_.skip(loose, any_object_rule());
    }
    builder_.require_satisfiable(rule, "the parameters of any tool");
    return rule;
  }

  // From the start of a part to the start of a block of calls.
  void add_block_start(StateId from, uint32_t limit = 0) {
    if (syntax().addresses_parts) {
      std::vector<std::string> headers;
      headers.reserve(format_.calls.tools.size());
      for (const auto& [name, types] : format_.calls.tools) headers.push_back(" to=" + name + format_.messages.message);
      from = after_any(from, headers);
    }
    builder_.skip(after_any(from, format_.call_starts), after_call_start_, limit);
  }

  StateId after_part(StateId from) {
    return format_.has_messages() ? after(from, format_.messages.end + format_.messages.start) : after_blank(from);
  }

  void add_calls(StateId from) {
    const bool is_list = style() == CallStyle::listed || style() == CallStyle::python;
    const bool has_tags =
        style() == CallStyle::tagged || (style() == CallStyle::elements && !markers().name_start.empty());
    if (continues_content()) from = after_part(from);
    add_block_start(from);
    if (style() == CallStyle::bare) builder_.skip(from, after_call_start_);
    StateId first = has_tags || style() == CallStyle::listed ? after_blank(after_call_start_) : after_call_start_;
    if (is_list) first = after_blank(after(first, "["));

    const StateId called = builder_.after_call(first, call_rule());
    StateId done = is_list ? after(after_blank(called), "]") : called;
    if (has_tags || style() == CallStyle::braces || style() == CallStyle::python)
      done = after_any(has_tags ? after_blank(done) : done, format_.call_ends);
    builder_.skip(builder_.after_optional(done, "\n"), Grammar::end);

    // Llama's and gpt-oss's templates take back only one call in a turn.
    if (!request_.parallel_tool_calls || !request_.tool_name.empty() || style() == CallStyle::bare || is_harmony())
      return;
    if (is_list || syntax().shares_block) {
      builder_.skip(after_blank(after(called, is_list ? "," : "")), first, max_calls - 1);
    } else {
      add_block_start(after_part(done), max_calls - 1);
    }
  }

  const ReplyFormat& format_;
  const Conversation& conversation_;
  const ChatRequest& request_;
  const Tokenizer& tokenizer_;
  bool follows_loose_schemas_;
  GrammarBuilder builder_;
  JsonSyntax syntax_{builder_};
  JsonSyntax braces_{builder_, markers().quote};
  std::optional<MemberSyntax> members_ = member_syntax(format_.calls);
  StateId after_call_start_ = builder_.add_state(), any_object_ = Grammar::end;
  std::vector<StateId> loose_rules_;
};

}  // namespace

std::shared_ptr<const Grammar> reply_grammar(const ReplyFormat& format, const Conversation& conversation,
                                             const ChatRequest& request, const Tokenizer& tokenizer) {
  const std::span<const Tool> tools = conversation.tools();
  const bool limits_calls = requires_call(request) || !request.parallel_tool_calls ||
                            std::any_of(tools.begin(), tools.end(), [](const Tool& tool) { return tool.strict; });
  if (!request.constrains_content() && (tools.empty() || !limits_calls)) return nullptr;
  try {
    return ReplyGrammar(format, conversation, request, tokenizer, requires_call(request)).build();
  } catch (const UsageError&) {
    if (!requires_call(request)) throw;
  }
  return ReplyGrammar(format, conversation, request, tokenizer, false)
      .build();  // the loose schemas may have been too large
}

}  // namespace hotrow
