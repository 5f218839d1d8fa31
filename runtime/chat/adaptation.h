#pragma once

#include <bitset>

#include "runtime/chat/transcript.h"

namespace hotrow {

// Rewrites for a template that refuses a valid conversation or leaves some of it out. The mildest come first.
struct Adaptation {
  enum : size_t {
    empty_content,         // a message that only calls tools gets a content of ""
    call_details,          // a call gets its type, and a result its tool's name
    tool_details,          // a tool gets an empty description and empty parameters; no tools become an empty list
    short_call_ids,        // of nine letters and digits
    preamble_as_thought,   // what is said beside a call joins the reasoning before it
    single_calls,          // each call has a message of its own, followed by its result
    one_system_message,    // those at the start are joined, and later ones come from the user
    alternating_roles,     // neighbours of one role are joined, and missing turns are empty ones
    system_as_user,        // the system message starts the user's first
    described_parameters,  // a parameter has a plain type, and its schema as its description
    escaped_markers,       // "<|" in the assistant's text is parted by a space of no width
    tools_as_text,         // as for a template that knows no tools
    count
  };
};
using Adaptations = std::bitset<Adaptation::count>;

// What a template with these traits does after these adaptations.
TemplateTraits adapt(TemplateTraits traits, Adaptations adaptations);

// Also writes into the messages whatever `traits` say that the template does not know.
Transcript adapt(Transcript transcript, const TemplateTraits& traits, Adaptations adaptations);

// The fixed text that describes tools to a template that knows none.
extern const std::string_view tool_instructions;

}  // namespace hotrow
