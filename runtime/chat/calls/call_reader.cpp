#include "runtime/chat/calls/call_reader.h"

#include "runtime/base/ordered_json.h"
#include "runtime/chat/calls/element_calls.h"
#include "runtime/chat/calls/json_calls.h"
#include "runtime/chat/calls/literal_calls.h"
#include "runtime/constraint/grammar.h"

namespace hotrow {

std::unique_ptr<CallReader> CallReader::make(const CallFormat& format, std::string recipient) {
  if (format.style() == CallStyle::elements) return read_element_call(format);
  if (format.style() == CallStyle::braces || format.style() == CallStyle::python) return read_literal_call(format);
  return read_json_call(format, std::move(recipient));
}

size_t unfinished_marker(std::string_view text, std::string_view marker) {
  size_t size = std::min(text.size(), marker.size());
  while (!text.ends_with(marker.substr(0, size))) --size;
  return size;
}

void append_escaped(std::string& json, std::string_view text) {
  for (const char byte : text) {
    if (byte == control_start || byte == control_end) continue;
    const std::string escape = json_escape(byte);
    json += escape.empty() ? std::string_view(&byte, 1) : escape;
  }
}

}  // namespace hotrow
