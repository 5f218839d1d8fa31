#pragma once

#include <map>
#include <string_view>

#include "runtime/base/ordered_json.h"

namespace hotrow::app {

// A field that OpenAI, Anthropic, llama-server, vLLM or a well-known client defines, where hotrow does not act on it.
struct KnownField {
  bool is_hint = false;  // no value of it changes what an answer says
  std::string_view off;  // otherwise a JSON list of the values that change nothing, beside the empty ones
  std::string_view advice;

  bool accepts(const OrderedJson& value) const;
};

const std::map<std::string_view, KnownField>& known_fields();

}  // namespace hotrow::app
