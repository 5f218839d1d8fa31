#pragma once

#include <map>
#include <memory>
#include <string>

#include "runtime/chat/calls/call_syntax.h"

namespace hotrow {

// The Types that a tool's schema allows for each parameter that it names.
using ParameterTypes = std::map<std::string, unsigned, std::less<>>;

// The calls that an answer may make. A control token in a marker is spelled as marked_piece() gives it.
struct CallFormat {
  const CallSyntax* syntax = &own_call_syntax();
  CallMarkers<std::string> markers;
  std::string id_start;                                      // CallStyle::named: it may follow the name
  std::map<std::string, ParameterTypes, std::less<>> tools;  // if there are none, no calls are looked for

  CallStyle style() const { return syntax->style; }
};

// Turns one call into a name and JSON, while its text arrives. It passes over that text only once.
class CallReader {
 public:
  enum class Status { open, complete, malformed };

  // `recipient` is the name, if a message's header has given it.
  static std::unique_ptr<CallReader> make(const CallFormat& format, std::string recipient);
  virtual ~CallReader() = default;

  // `text` starts with the call, after the block's marker and any bracket. Each time it is at least as long as before.
  virtual Status read(std::string_view text) = 0;

  size_t size() const { return at_; }                          // of the text that it has taken
  const std::string& name() const { return name_; }            // empty until it is whole
  const std::string& arguments() const { return arguments_; }  // so far; it is never changed, only added to

 protected:
  static constexpr size_t max_name_bytes = 256;

  size_t at_ = 0;
  std::string name_;
  std::string arguments_;
};

constexpr std::string_view white_space = " \t\r\n";

// The size of the longest end of `text` that more text could make into `marker`.
size_t unfinished_marker(std::string_view text, std::string_view marker);
// As inside a JSON string. A control token becomes its text.
void append_escaped(std::string& json, std::string_view text);

}  // namespace hotrow
