#pragma once

#include "runtime/chat/chat_request.h"

// Conversations in the JSON of OpenAI's chat completions, which chat logs use too. What is malformed is a UsageError.
namespace hotrow {

// `place` names its message in the error.
Speaker read_role(std::string_view name, const std::string& place);

// Content is a string, null, or a list of text parts. A call's `arguments` are an object, or JSON in a string.
std::vector<Message> read_openai_messages(const OrderedJson& messages);

std::vector<Tool> read_openai_tools(const OrderedJson& tools);
// Templates take them as an object. The API has a string, in which a model may have written anything.
OrderedJson read_call_arguments(const OrderedJson* given);

}  // namespace hotrow
