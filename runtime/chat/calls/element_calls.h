#pragma once

#include "runtime/chat/calls/call_reader.h"

namespace hotrow {

// For CallStyle::elements. A value is a string unless it reads as another type that its parameter may have.
std::unique_ptr<CallReader> read_element_call(const CallFormat& format);

}  // namespace hotrow
