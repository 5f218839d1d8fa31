#include "runtime/base/json.h"

#include <fmt/core.h>

#include "runtime/base/plain_text.h"

namespace hotrow {
namespace {

// Copying and printing a document recurse. The parser's own callback could count depth, but in quadratic time.
bool nests_too_deeply(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && depth <= max_json_depth; ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (!quoted) depth += static_cast<int>(c == '[' || c == '{') - static_cast<int>(c == ']' || c == '}');
  }
  return depth > max_json_depth;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view origin, std::string_view fix) {
  require_utf8(text, origin);
  if (nests_too_deeply(text)) {
    throw Error(fmt::format("{}: JSON is nested more than {} levels deep", origin, max_json_depth), std::string(fix));
  }
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    throw_json_error(error, origin, fix);
  }
}

std::string dump_json(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

void throw_json_error(const Json::exception& error, std::string_view origin, std::string_view fix) {
  std::string_view detail = error.what();
  detail.remove_prefix(detail.find(' ') + 1);  // the library's "[json.exception...]" tag
  throw Error(fmt::format("{}: invalid JSON: {:.200}", origin, detail), std::string(fix));
}

}  // namespace hotrow
