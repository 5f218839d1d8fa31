#pragma once

#include "apps/api/call.h"

namespace hotrow::app {

// A gap in a file, for a model that was trained to fill in the middle.
struct Gap {
  std::string prefix, suffix;
  std::vector<std::pair<std::string, std::string>> other_files;  // each a name and a text
};

// No text becomes a control token. Throws a Refusal that names `parameter` if the model has no tokens for this.
std::vector<Token> infill_prompt(const ServedModel& served, const Gap& gap, const char* parameter);

}  // namespace hotrow::app
