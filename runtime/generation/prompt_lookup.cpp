#include "runtime/generation/prompt_lookup.h"

#include <algorithm>
#include <bit>

namespace hotrow {
namespace {

// The short one finds a match early. The long one finds the right place where the short one is common, as in code.
constexpr size_t short_gram = 3, long_gram = 8;
constexpr size_t longest_match = 32;  // a longer one counts as this
constexpr size_t bucket_bits = 17;
constexpr float learning_rate = 1.F / 16;

size_t bucket_of(std::span<const Token> gram) {
  uint64_t hash = gram.size();
  for (const Token token : gram) hash = (std::rotl(hash, 23) + static_cast<uint32_t>(token)) * 0x9E3779B97F4A7C15;
  return hash >> (64 - bucket_bits);
}

size_t length_class(size_t length) { return std::bit_width(std::min(length, longest_match)) - 2; }

// How many tokens before `end` equal the last ones of `text`.
size_t match_length(std::span<const Token> text, size_t end) {
  size_t length = 0;
  while (length < std::min(end, longest_match) && text[end - 1 - length] == text[text.size() - 1 - length]) ++length;
  return length;
}

}  // namespace

PromptLookup::PromptLookup(size_t prompt_size) : prompt_size_(prompt_size), latest_ends_(size_t{1} << bucket_bits) {}

// A match is followed for as long as it holds, unless a longer one turns up.
void PromptLookup::index_last_token(std::span<const Token> text) {
  if (match_.length > 0) {
    const bool holds = text.back() == text[match_.end];
    float& rate = hit_rates_[length_class(match_.length)];
    if (text.size() > prompt_size_) rate += learning_rate * (static_cast<float>(holds) - rate);
    match_ = holds ? Match{match_.end + 1, std::min(match_.length + 1, longest_match)} : Match{};
  }
  for (const size_t gram : {long_gram, short_gram}) {
    if (text.size() < gram) continue;
    uint32_t& latest = latest_ends_[bucket_of(text.last(gram))];
    const size_t length = match_length(text, latest);
    if (length >= short_gram && length > match_.length) match_ = {latest, length};
    latest = static_cast<uint32_t>(text.size());
  }
}

std::optional<DraftToken> PromptLookup::propose(std::span<const Token> text, size_t drafted) {
  for (; indexed_ + drafted < text.size(); ++indexed_) index_last_token(text.first(indexed_ + 1));
  if (match_.length == 0) return std::nullopt;
  // A match near the end runs on into the draft, and so repeats.
  return DraftToken{text[match_.end + drafted], hit_rates_[length_class(match_.length + drafted)]};
}

}  // namespace hotrow
