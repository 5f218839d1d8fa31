#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/base/file.h"

// The files that flags name, and the standard input in their place. All text must be UTF-8.
namespace hotrow::app {

// A UsageError if `output`, which `flag` names, is one of `inputs`, or a model's file inside one of them.
void refuse_to_overwrite(std::string_view flag, const Path& output, const std::vector<Path>& inputs);

// The content of a -f file, or else what is piped in, byte for byte. Nothing if there is neither.
std::optional<std::string> read_exact_text(const std::optional<std::string>& file, Reporter& reporter);

// A file as an editor shows it: without a BOM or its last newline, and with "\n" for any line ending.
std::string read_prompt(const std::string& path);
std::string read_piped_prompt();

// What is piped in, then `file`, then `text`, with a blank line between those that there are. `other_input` is a path
// that the command also reads, which may be the pipe itself.
std::optional<std::string> gather_prompt(const std::optional<std::string>& file, const std::optional<std::string>& text,
                                         const std::string& other_input, Reporter& reporter);

}  // namespace hotrow::app
