#include "runtime/decoder/prompt_lookup.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace hotrow {
namespace {

// The short one finds a match early. The long one finds the right place where the short one is common, as in code.
constexpr size_t short_gram = 3, long_gram = 8;
constexpr size_t longest_match = 32;  // a longer one counts as this
constexpr size_t slot_bits = 17;
constexpr float learning_rate = 1.F / 16;

size_t slot_of(std::span<const Token> gram) {
  uint64_t hash = gram.size();
  for (const Token token : gram) hash = (std::rotl(hash, 23) + static_cast<uint32_t>(token)) * 0x9E3779B97F4A7C15;
  return hash >> (64 - slot_bits);
}

size_t length_class(size_t length) { return std::bit_width(std::min(length, longest_match)) - 2; }

}  // namespace

PromptLookup::PromptLookup(std::span<const Token> prompt, size_t capacity)
    : text_(capacity), latest_ends_(size_t{1} << slot_bits) {
  for (const Token token : prompt) index(token);
}

void PromptLookup::append(Token token) {
  if (match_.length > 0) {
    float& rate = hit_rates_[length_class(match_.length)];
    rate += learning_rate * (static_cast<float>(token == guess(0)) - rate);
  }
  index(token);
}

// A match is followed for as long as it holds, unless a longer one turns up.
void PromptLookup::index(Token token) {
  if (size_ == text_.size()) throw std::length_error("prompt lookup: the text is over its capacity");
  const bool holds = match_.length > 0 && token == guess(0);
  match_ = holds ? Match{match_.end + 1, std::min(match_.length + 1, longest_match)} : Match{};
  text_[size_++] = token;
  for (const size_t gram : {long_gram, short_gram}) {
    if (size_ < gram) continue;
    uint32_t& latest = latest_ends_[slot_of(text_.span().subspan(size_ - gram, gram))];
    if (const Match found = match_at(latest); found.length >= short_gram && found.length > match_.length)
      match_ = found;
    latest = static_cast<uint32_t>(size_);
  }
}

PromptLookup::Match PromptLookup::match_at(size_t end) const {
  size_t length = 0;
  while (length < std::min(end, longest_match) && text_[end - 1 - length] == text_[size_ - 1 - length]) ++length;
  return {end, length};
}

float PromptLookup::chance(size_t ahead) const {
  return match_.length > 0 ? hit_rates_[length_class(match_.length + ahead)] : 0;
}

// What runs into the end of the text repeats with that period.
Token PromptLookup::guess(size_t ahead) const { return text_[match_.end + ahead % (size_ - match_.end)]; }

}  // namespace hotrow
