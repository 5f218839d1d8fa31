#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hotrow::app {

// Both throw a UsageError that names `source` if there is no key, or an entry that cannot be one. No error quotes a
// key.
std::vector<std::string> keys_in_list(const std::string& source, const std::string& text);  // separated by commas
std::vector<std::string> keys_in_file(const std::string& source, const std::string& text);  // lines, with # comments

// The index of the first of `keys` that equals `given`. The time taken tells nothing of any key.
std::optional<size_t> find_key(const std::vector<std::string>& keys, std::string_view given);

}  // namespace hotrow::app
