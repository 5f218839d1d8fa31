#pragma once

#include <map>
#include <string>

#include "runtime/base/file.h"
#include "runtime/model/config.h"

namespace hotrow {

// What a model's documents say about chat.
struct TemplateSource {
  std::map<std::string, std::string> templates;       // by name, such as "default" and "tool_use"
  std::map<std::string, std::string> special_tokens;  // bos_token and the like
};

// `folder` names the documents in errors.
TemplateSource find_templates(const Documents& documents, const Path& folder);

}  // namespace hotrow
