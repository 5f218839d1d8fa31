#pragma once

#include <string>
#include <string_view>

#include "runtime/base/file.h"

// Text as it comes from users' files and from servers. `origin` names it in errors.
namespace hotrow {

constexpr std::string_view utf8_bom = "\xEF\xBB\xBF";

constexpr std::string_view without_bom(std::string_view text) {
  return text.substr(text.starts_with(utf8_bom) ? utf8_bom.size() : 0);
}

// Throws if `start` has the BOM of UTF-16.
void refuse_utf16(std::string_view start, const std::string& origin);

// Throws if `content` is the short text that git leaves in place of a large file.
void refuse_lfs_pointer(Bytes content, const std::string& origin);

// Safe and short enough for a message.
std::string printable(std::string_view text);

}  // namespace hotrow
