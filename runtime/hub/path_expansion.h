#pragma once

#include <string>

// What huggingface_hub does to the paths in its variables, which no shell has expanded if they come from a unit file
// or a container's settings.
namespace hotrow::hub {

// As Python's os.path.expanduser(): a leading ~ or ~NAME becomes that home folder, if it is known.
std::string expand_home(const std::string& path);
// As os.path.expandvars(): $NAME and ${NAME} become the variable's value, if it is set.
std::string expand_variables(const std::string& path);

}  // namespace hotrow::hub
