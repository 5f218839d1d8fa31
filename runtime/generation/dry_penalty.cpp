#include "runtime/generation/dry_penalty.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/generation/sampler.h"

namespace hotrow {

DryPenalty::DryPenalty(const SamplerOptions& options, const Tokenizer& tokenizer, size_t vocabulary, size_t most_tokens)
    : multiplier_(options.dry_multiplier),
      base_(options.dry_base),
      allowed_length_(options.dry_allowed_length),
      last_n_(multiplier_ != 0 ? options.dry_last_n : 0) {
  if (last_n_ == 0) return;
  breaks_.resize(vocabulary);
  longests_.resize(vocabulary);
  matches_.reserve(std::min(last_n_, most_tokens));
  for (size_t token = 0; token < vocabulary; ++token) {
    const std::string_view piece = tokenizer.piece(static_cast<Token>(token));
    breaks_[token] = std::ranges::any_of(options.dry_breakers, [&](const std::string& breaker) {
      return !breaker.empty() && piece.find(breaker) != piece.npos;
    });
  }
}

// The Z-algorithm, on the text backwards.
void DryPenalty::match_ends(std::span<const Token> text) {
  const auto back = text.rbegin();
  matches_.assign(text.size(), 0);
  for (size_t distance = 1, left = 0, right = 0; distance < text.size(); ++distance) {
    size_t length = distance < right ? std::min<size_t>(right - distance, matches_[distance - left]) : 0;
    while (distance + length < text.size() && back[length] == back[distance + length]) ++length;
    matches_[distance] = static_cast<uint32_t>(length);
    if (distance + length <= right) continue;
    left = distance;
    right = distance + length;
  }
}

void DryPenalty::apply(std::span<const Token> text, std::span<float> scores) {
  if (last_n_ == 0) return;
  text = text.last(std::min(text.size(), last_n_));
  const auto back = text.rbegin();
  const auto unbroken =
      static_cast<uint32_t>(std::find_if(back, text.rend(), [&](Token token) { return breaks_[token]; }) - back);
  if (unbroken < std::max<size_t>(allowed_length_, 1)) return;
  match_ends(text);
  for (size_t distance = 1; distance < text.size(); ++distance) {
    uint32_t& longest = longests_[back[distance - 1]];
    longest = std::max(longest, std::min(matches_[distance], unbroken));
  }
  for (const Token token : text) {
    const uint32_t length = std::exchange(longests_[token], 0);
    if (length == 0 || length < allowed_length_ || breaks_[token]) continue;
    const double penalty = multiplier_ * std::pow<double>(base_, length - allowed_length_);
    scores[token] -= static_cast<float>(std::min(penalty, 1e30));
  }
}

}  // namespace hotrow
