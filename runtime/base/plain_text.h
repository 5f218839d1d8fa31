#pragma once

#include <string>
#include <string_view>

#include "runtime/base/error.h"
#include "runtime/base/file.h"

// Text as it comes from users' files and from servers. `origin` names it in errors.
namespace hotrow {

constexpr std::string_view utf8_bom = "\xEF\xBB\xBF";

constexpr std::string_view without_bom(std::string_view text) {
  return text.substr(text.starts_with(utf8_bom) ? utf8_bom.size() : 0);
}

struct TextCheck {
  size_t line = 1;  // where the bytes start in their origin
  size_t offset = 0;
  bool allow_zero_bytes = false;  // they are valid UTF-8, but no editor writes them in it
};

// Called wherever bytes become text; all code behind it relies on valid UTF-8. `Failure` is Error or UsageError.
template <class Failure = Error>
void require_utf8(std::string_view bytes, std::string_view origin, TextCheck check = {});

// Throws if `content` is the short text that git leaves in place of a large file.
void refuse_lfs_pointer(Bytes content, const std::string& origin);

// Safe and short enough for a message.
std::string printable(std::string_view text);

}  // namespace hotrow
