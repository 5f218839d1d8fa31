#pragma once

#include <optional>

#include "runtime/base/ordered_json.h"
#include "runtime/chat/calls/call_reader.h"

namespace hotrow {

// For CallStyle::braces and CallStyle::python.
std::unique_ptr<CallReader> read_literal_call(const CallFormat& format);

// A whole value, in JSON or as Python prints it.
std::optional<OrderedJson> parse_literal(std::string_view text);

}  // namespace hotrow
