#include "runtime/tokenizer/token_count_bound.h"

#include <algorithm>
#include <cstring>

#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

constexpr size_t token_start_bytes = sizeof(uint32_t);
constexpr int token_start_hash_bits = 16;

// Fibonacci hashing. A collision only loosens the bound.
size_t hash_of_start(std::string_view text) {
  uint32_t start = 0;
  std::memcpy(&start, text.data(), std::min(text.size(), token_start_bytes));
  return (start * 0x9E3779B1U) >> (32 - token_start_hash_bits);
}

}  // namespace

TokenCountBound::TokenCountBound() : longest_(size_t{1} << token_start_hash_bits, token_start_bytes) {}

void TokenCountBound::add_token(std::string_view spelling) {
  if (spelling.size() <= token_start_bytes) return;
  uint32_t& longest = longest_[hash_of_start(spelling)];
  longest = std::max(longest, static_cast<uint32_t>(spelling.size()));
}

// The fewest tokens that would cover the word if each were as long as its first bytes allow.
size_t TokenCountBound::least_tokens(std::string_view word, size_t enough,
                                     FunctionRef<bool(std::string_view)> encodable) const {
  size_t tokens = 0;
  size_t covered = 0;  // bytes that `tokens` could cover
  size_t reach = 0;    // and with one token more
  for (size_t offset = 0; offset < word.size() && tokens < enough;) {
    const std::string_view rest = word.substr(offset);
    const std::string_view character = rest.substr(0, first_character(rest).size);
    if (!encodable(character)) break;
    if (offset > covered) {
      ++tokens;
      covered = reach;
    }
    reach = std::max(reach, offset + longest_[hash_of_start(rest)]);
    offset += character.size();
  }
  return tokens;
}

}  // namespace hotrow
