#include "apps/server/api_keys.h"

#include <fmt/core.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/replace.hpp>
#include <boost/algorithm/string/split.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <boost/tokenizer.hpp>

#include "runtime/base/error.h"

namespace hotrow::app {
namespace {

// What fails this is a comment in another style, a ruler or a label, and must not open the server.
bool can_be_key(const std::string& entry) {
  const auto visible = [](char byte) { return byte > ' ' && byte <= '~'; };
  return std::all_of(entry.begin(), entry.end(), visible) &&
         std::any_of(entry.begin(), entry.end(), boost::is_alnum()) && !entry.starts_with('#') &&
         !entry.starts_with(';');
}

std::vector<std::string> checked_keys(const std::string& source, const char* unit, std::vector<std::string> entries) {
  for (size_t i = 0; i < entries.size(); ++i) {
    boost::trim(entries[i]);
    if (entries[i].empty() || can_be_key(entries[i])) continue;
    throw UsageError(fmt::format("{} {} of {} is not a key", unit, i + 1, source),
                     "a key is ASCII without spaces, has a letter or a digit, and starts with neither # nor ;. "
                     "In a file, start a comment with #");
  }
  std::erase(entries, "");
  // That is most likely an unset shell variable, and must not leave the server open.
  if (entries.empty()) throw UsageError(source + " holds no key", "give a key, or leave it out to serve without one");
  return entries;
}

// A # inside a word belongs to the key.
void remove_comment(std::string& line) {
  if (line.starts_with('#')) line.clear();
  line.resize(std::min({line.size(), line.find(" #"), line.find("\t#")}));
}

std::array<unsigned char, SHA256_DIGEST_LENGTH> digest_of_key(std::string_view key) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> bytes;
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), bytes.data());
  return bytes;
}

}  // namespace

std::vector<std::string> keys_in_list(const std::string& source, const std::string& text) {
  using Separator = boost::escaped_list_separator<char>;
  const boost::tokenizer<Separator> fields(text, Separator("", ",", "\""));
  return checked_keys(source, "entry", {fields.begin(), fields.end()});
}

std::vector<std::string> keys_in_file(const std::string& source, const std::string& text) {
  std::string plain = boost::replace_all_copy(text, "\r\n", "\n");
  boost::replace_all(plain, "\uFEFF", "");  // files that were joined have a byte order mark each
  std::vector<std::string> lines;
  boost::split(lines, plain, boost::is_any_of("\r\n"));
  for (std::string& line : lines) remove_comment(line);
  return checked_keys(source, "line", std::move(lines));
}

std::optional<size_t> find_key(const std::vector<std::string>& keys, std::string_view given) {
  const auto digest = digest_of_key(given);  // digests have one length
  std::optional<size_t> found;
  for (size_t i = 0; i < keys.size(); ++i) {
    const bool same = CRYPTO_memcmp(digest_of_key(keys[i]).data(), digest.data(), digest.size()) == 0;
    if (same && !found) found = i;
  }
  return found;
}

}  // namespace hotrow::app
