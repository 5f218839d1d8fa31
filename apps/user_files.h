#pragma once

#include <string>
#include <vector>

#include "runtime/base/file.h"

// The files that flags name.
namespace hotrow::app {

// A UsageError if `output`, which `flag` names, is one of `inputs`, or a model's file inside one of them.
void refuse_to_overwrite(std::string_view flag, const Path& output, const std::vector<Path>& inputs);

// The content of a -f file, byte for byte. It must be UTF-8.
std::string read_text(const std::string& path);
// The same as an editor shows it: without a BOM, carriage returns before newlines, or the last newline.
std::string read_prompt(const std::string& path);

}  // namespace hotrow::app
