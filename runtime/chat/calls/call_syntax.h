#pragma once

#include <array>
#include <string_view>

namespace hotrow {

// How a model writes a tool call.
enum class CallStyle {
  tagged,    // <tool_call>{"name": ..., "arguments": ...}</tool_call>
  bare,      // {"name": ..., "parameters": ...} as the whole answer
  listed,    // a marker and [{"name": ..., "arguments": ...}]
  named,     // [TOOL_CALLS]name[ARGS]{...}
  harmony,   // a message to=functions.name
  elements,  // each name and value between markers. A string has no quotes, so the schema decides what is one
  braces,    // call:name{key:value}, with a marker around each string
  python,    // [name(key=value)]
};

// A block of calls, with white space allowed between its markers:
//
//   start (name_start NAME name_end (key_start KEY key_end value_start VALUE value_end)* call_end)+ end
template <class Text>
struct CallMarkers {
  Text start, end;
  Text name_start, name_end, call_end;
  Text key_start, key_end, value_start, value_end;
  Text string_flag, json_flag;  // if not empty, one of them takes the place of value_start
  Text quote;                   // around a string, in CallStyle::braces
};

struct CallSyntax {
  std::string_view family;  // for the report
  CallStyle style = CallStyle::tagged;
  // A template has this syntax if it shows all of `signs` for a call of `probe` with a `text`, and not `unless`.
  std::array<std::string_view, 2> signs;
  std::string_view unless;
  CallMarkers<std::string_view> markers;
  bool pads_values = false;      // with a line break on each side
  bool shares_block = false;     // between the calls of an answer
  bool addresses_parts = false;  // each part of an answer is a message to=self, to=user or to=NAME
};

// Null if `shown` has none that hotrow reads.
const CallSyntax* recognize_call_syntax(std::string_view shown);
// The one that hotrow explains to a model whose template has none.
const CallSyntax& own_call_syntax();

}  // namespace hotrow
