#pragma once

#include "runtime/chat/calls/call_reader.h"

namespace hotrow {

// For the styles whose arguments are JSON already. Their white space is made the same in all.
std::unique_ptr<CallReader> read_json_call(const CallFormat& format, std::string recipient);

}  // namespace hotrow
