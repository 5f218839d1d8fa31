#pragma once

#include "runtime/base/json.h"
#include "runtime/model/config.h"

namespace hotrow {

// A config.json as the readers of sizes, layers and RoPE take it.
struct ResolvedConfig {
  const Architecture* architecture = nullptr;
  Json settings;  // from the keys in scope, under Llama's names, with the architecture's defaults
};

// Finds the architecture, and decides which keys count. One that it has and hotrow cannot obey is an Error.
ResolvedConfig resolve_config(Json document, std::string_view origin, KeyScope scope);

}  // namespace hotrow
