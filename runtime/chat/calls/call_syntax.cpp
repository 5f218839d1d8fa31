#include "runtime/chat/calls/call_syntax.h"

#include <algorithm>

namespace hotrow {
namespace {

using Markers = CallMarkers<std::string_view>;

constexpr Markers function_elements(std::string_view start, std::string_view end) {
  return {.start = start,
          .end = end,
          .name_start = "<function=",
          .name_end = ">",
          .call_end = "</function>",
          .key_start = "<parameter=",
          .key_end = ">",
          .value_end = "</parameter>"};
}

constexpr Markers dsml_elements(std::string_view start, std::string_view end) {
  return {.start = start,
          .end = end,
          .name_start = "<｜DSML｜invoke name=\"",
          .name_end = "\">",
          .call_end = "</｜DSML｜invoke>",
          .key_start = "<｜DSML｜parameter name=\"",
          .key_end = "\"",
          .value_end = "</｜DSML｜parameter>",
          .string_flag = "string=\"true\">",
          .json_flag = "string=\"false\">"};
}

// The first that fits counts.
constexpr CallSyntax call_syntaxes[] = {
    {.family = "gpt-oss", .style = CallStyle::harmony, .signs = {"<|channel|>", "to=functions."}},
    {.family = "Mistral 3",
     .style = CallStyle::named,
     .signs = {"[TOOL_CALLS]", "[ARGS]"},
     .markers = {.start = "[TOOL_CALLS]", .name_end = "[ARGS]"}},
    {.family = "Mistral", .style = CallStyle::listed, .signs = {"[TOOL_CALLS]"}, .markers = {.start = "[TOOL_CALLS]"}},
    {.family = "Granite 3",
     .style = CallStyle::listed,
     .signs = {"<|tool_call|> followed by a JSON list"},
     .markers = {.start = "<|tool_call|>"}},
    {.family = "Llama 3",
     .style = CallStyle::bare,
     .signs = {R"({"name": "probe", "parameters": {"text")"},
     .markers = {.start = "<|python_tag|>", .end = ";"}},
    {.family = "Seed",
     .style = CallStyle::elements,
     .signs = {"<seed:tool_call>", "<function=probe>"},
     .markers = function_elements("<seed:tool_call>", "</seed:tool_call>")},
    {.family = "Qwen3-Coder",
     .style = CallStyle::elements,
     .signs = {"<tool_call>", "<parameter=text>"},
     .markers = function_elements("<tool_call>", "</tool_call>"),
     .pads_values = true},
    {.family = "GLM",
     .style = CallStyle::elements,
     .signs = {"<tool_call>probe", "<arg_key>text</arg_key>"},
     .markers = {.start = "<tool_call>",
                 .end = "</tool_call>",
                 .key_start = "<arg_key>",
                 .key_end = "</arg_key>",
                 .value_start = "<arg_value>",
                 .value_end = "</arg_value>"}},
    {.family = "MiniMax M2",
     .style = CallStyle::elements,
     .signs = {"<minimax:tool_call>", "<parameter name=\"text\">"},
     .markers = {.start = "<minimax:tool_call>",
                 .end = "</minimax:tool_call>",
                 .name_start = "<invoke name=\"",
                 .name_end = "\">",
                 .call_end = "</invoke>",
                 .key_start = "<parameter name=\"",
                 .key_end = "\">",
                 .value_end = "</parameter>"},
     .shares_block = true},
    {.family = "DeepSeek V4",
     .style = CallStyle::elements,
     .signs = {"<｜DSML｜tool_calls>"},
     .markers = dsml_elements("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"),
     .shares_block = true},
    {.family = "DeepSeek V3.2",
     .style = CallStyle::elements,
     .signs = {"<｜DSML｜function_calls>"},
     .markers = dsml_elements("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
     .shares_block = true},
    {.family = "Glimmer",
     .style = CallStyle::elements,
     .signs = {"<atem:function_calls>", "<|message|>"},
     .markers = {.start = "<atem:function_calls>",
                 .end = "</atem:function_calls>",
                 .name_start = "<atem:invoke name=\"",
                 .name_end = "\">",
                 .call_end = "</atem:invoke>",
                 .key_start = "<atem:parameter name=\"",
                 .key_end = "\">",
                 .value_end = "</atem:parameter>"},
     .addresses_parts = true},
    {.family = "Gemma 4",
     .style = CallStyle::braces,
     .signs = {"<|tool_call>call:probe{"},
     .markers = {.start = "<|tool_call>", .end = "<tool_call|>", .name_start = "call:", .quote = "<|\"|>"}},
    {.family = "LFM2",
     .style = CallStyle::python,
     .signs = {"<|tool_call_start|>"},
     .markers = {.start = "<|tool_call_start|>", .end = "<|tool_call_end|>"}},
    {.family = "Hermes",
     .style = CallStyle::tagged,
     .signs = {"</tool_call>", "\"arguments\":"},
     .unless = "<tool_calls>",
     .markers = {.start = "<tool_call>", .end = "</tool_call>"}},
};

}  // namespace

const CallSyntax* recognize_call_syntax(std::string_view shown) {
  const auto is_shown = [&](std::string_view sign) { return shown.find(sign) != shown.npos; };
  const auto* found = std::ranges::find_if(call_syntaxes, [&](const CallSyntax& syntax) {
    return std::ranges::all_of(syntax.signs, is_shown) && (syntax.unless.empty() || !is_shown(syntax.unless));
  });
  return found != std::end(call_syntaxes) ? found : nullptr;
}

const CallSyntax& own_call_syntax() { return std::end(call_syntaxes)[-1]; }

}  // namespace hotrow
