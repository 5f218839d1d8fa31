#include "runtime/hub/names.h"

#include <algorithm>

namespace hotrow::hub {
namespace {

bool is_name_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '.' || c == '_' || c == '-';
}

// "--" separates the owner from the repository in the cache's folder names.
bool is_id_part(std::string_view text) {
  constexpr size_t longest = 96;
  return is_plain_file_name(text) && text.size() <= longest && text.find("--") == std::string_view::npos;
}

// Removes from `text` the part that starts with `mark`, up to the other mark or the end, and returns what follows
// `mark`.
std::optional<std::string> take_suffix(std::string& text, char mark) {
  const size_t start = text.find(mark);
  if (start == std::string::npos) return std::nullopt;
  const size_t size = text.find_first_of("@:", start + 1) - start;
  std::string suffix = text.substr(start + 1, size - 1);
  text.erase(start, size);
  return suffix;
}

}  // namespace

std::optional<ModelName> parse_model_name(std::string_view text) {
  std::string id(text);
  const auto revision = take_suffix(id, '@'), tag = take_suffix(id, ':');
  const size_t slash = id.find('/');
  if (slash == std::string::npos || (tag && !is_plain_path(*tag))) return std::nullopt;
  ModelName name{id.substr(0, slash), id.substr(slash + 1), revision.value_or("main"), tag.value_or("")};
  if (!is_id_part(name.owner) || !is_id_part(name.repository) || !is_plain_path(name.revision)) return std::nullopt;
  return name;
}

bool is_hash(std::string_view text) {
  return (text.size() == sha1_digits || text.size() == sha256_digits) &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_plain_file_name(std::string_view text) {
  constexpr size_t longest = 200;  // leaves room for a suffix in the 255 bytes that file systems allow
  return !text.empty() && text.size() <= longest && text.front() != '.' && text.front() != '-' &&
         std::all_of(text.begin(), text.end(), is_name_character);
}

bool is_plain_path(std::string_view text) {
  for (size_t slash = text.find('/'); slash != std::string_view::npos; slash = text.find('/')) {
    if (!is_plain_file_name(text.substr(0, slash))) return false;
    text.remove_prefix(slash + 1);
  }
  return is_plain_file_name(text);
}

}  // namespace hotrow::hub
