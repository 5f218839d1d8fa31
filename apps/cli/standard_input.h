#pragma once

#include <string>
#include <vector>

#include "runtime/base/file.h"

// Text that is piped or redirected to a command. A terminal or a device such as /dev/null gives none.
namespace hotrow::app {

constexpr auto standard_input_name = "the standard input";

// Whether text has come. It waits for the first byte or the end if the command has no other text, or if an earlier
// command of a pipeline is running. Otherwise it waits only a moment: ssh and many programs give a child a pipe that
// they never write to or close.
bool has_piped_text(bool has_other_text, Reporter& reporter);

// Whether one of `paths` is the standard input under another name, such as /dev/stdin.
bool names_standard_input(const std::vector<std::string>& paths);

// All of it, unchecked. More than `limit` bytes is an Error.
std::string read_standard_input(uint64_t limit);

}  // namespace hotrow::app
