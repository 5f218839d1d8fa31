#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "runtime/base/error.h"

namespace hotrow {

using Json = nlohmann::json;

constexpr int max_json_depth = 64;  // deeper nesting is refused

// Parses `text`, which may start with a BOM. `origin` names it in errors, and `fix` is their advice.
Json parse_json(std::string_view text, std::string_view origin, std::string_view fix);

// On one line. Invalid UTF-8, which names from files may hold, becomes U+FFFD.
std::string dump_json(const Json& value);

[[noreturn]] void throw_json_error(const Json::exception& error, std::string_view origin, std::string_view fix);

// Returns `read(document)`. A missing key or a value of the wrong type becomes an Error that names `origin`.
template <class Read>
auto read_json(std::string_view text, std::string_view origin, std::string_view fix, Read read) {
  try {
    return read(parse_json(text, origin, fix));
  } catch (const Json::exception& error) {
    throw_json_error(error, origin, fix);
  }
}

}  // namespace hotrow
