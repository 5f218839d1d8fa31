#include "runtime/base/plain_text.h"

#include <fmt/format.h>

#include "runtime/base/error.h"

namespace hotrow {

void refuse_utf16(std::string_view start, const std::string& origin) {
  if (!start.starts_with("\xFF\xFE") && !start.starts_with("\xFE\xFF")) return;
  throw Error(fmt::format("{} is UTF-16 text", origin), "save it as UTF-8");
}

void refuse_lfs_pointer(Bytes content, const std::string& origin) {
  if (!text_of(content).starts_with("version https://git-lfs")) return;
  throw Error(fmt::format("{} is a Git LFS pointer, not the file itself", origin),
              "run `git lfs pull` in that repository");
}

std::string printable(std::string_view text) {
  constexpr size_t limit = 100;
  std::string safe(text.substr(0, limit));
  for (char& c : safe) c = c >= ' ' && c <= '~' ? c : '?';
  return text.size() > limit ? safe + "..." : safe;
}

}  // namespace hotrow
