#include "runtime/base/json.h"

#include <fmt/core.h>

#include "runtime/base/json_builder.h"
#include "runtime/base/plain_text.h"

namespace hotrow {

Json parse_json(std::string_view text, std::string_view origin, std::string_view fix) {
  require_utf8(text, origin);
  JsonBuilder<Json> builder;
  if (!builder.parse(text)) throw Error(fmt::format("{}: {}", origin, builder.problem()), std::string(fix));
  return builder.take();
}

std::string dump_json(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

void throw_json_error(const Json::exception& error, std::string_view origin, std::string_view fix) {
  std::string_view detail = error.what();
  detail.remove_prefix(detail.find(' ') + 1);  // the library's "[json.exception...]" tag
  throw Error(fmt::format("{}: invalid JSON: {:.200}", origin, detail), std::string(fix));
}

}  // namespace hotrow
