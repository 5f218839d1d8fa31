#include "runtime/base/plain_text.h"

#include <fmt/format.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <memory>

namespace hotrow {
namespace {

// The offset of the first byte that is not UTF-8, or npos. PCRE2 validates a whole subject before it matches.
size_t find_invalid_utf8(std::string_view bytes) {
  if (bytes.empty()) return bytes.npos;
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  static const pcre2_code* const anything =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(""), 0, PCRE2_UTF, &error, &error_offset, nullptr);
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(pcre2_match_data_create(1, nullptr),
                                                                             pcre2_match_data_free);
  const int result =
      pcre2_match(anything, reinterpret_cast<PCRE2_SPTR>(bytes.data()), bytes.size(), 0, 0, match.get(), nullptr);
  if (result >= 0) return bytes.npos;
  if (result > PCRE2_ERROR_UTF8_ERR1 || result < PCRE2_ERROR_UTF8_ERR21) throw std::bad_alloc();
  return pcre2_get_startchar(match.get());
}

}  // namespace

template <class Failure>
void require_utf8(std::string_view bytes, std::string_view origin, TextCheck check) {
  const size_t offset = std::min(find_invalid_utf8(bytes), check.allow_zero_bytes ? bytes.npos : bytes.find('\0'));
  if (offset == bytes.npos) return;
  const size_t line = check.line + std::count(bytes.begin(), bytes.begin() + offset, '\n');
  throw Failure(fmt::format("{}, line {}: the byte 0x{:02X} at byte offset {} is not UTF-8 text", origin, line,
                            static_cast<uint8_t>(bytes[offset]), check.offset + offset),
                "convert it to UTF-8 (iconv does so from UTF-16 or a code page), or replace it if it is damaged");
}

template void require_utf8<Error>(std::string_view, std::string_view, TextCheck);
template void require_utf8<UsageError>(std::string_view, std::string_view, TextCheck);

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
