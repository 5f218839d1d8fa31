#include "runtime/decoder/speculator.h"

#include <algorithm>

#include "runtime/base/units.h"

namespace hotrow {
namespace {

// Chances and costs are both estimates, so a guess must promise more than breaking even.
constexpr float least_speedup = 1.15F;

}  // namespace

Speculator::Speculator(Decoder& decoder, size_t vocabulary, std::span<const Token> prompt,
                       const Speculation& speculation)
    : decoder_(decoder), vocabulary_(vocabulary), position_(decoder.position()) {
  if (!speculation) return;
  costs_ = *speculation;
  lookup_.emplace(prompt, decoder.context());
  batch_.reserve(guessing_passes.back());
  logits_ = Buffer<float>(guessing_passes.back() * vocabulary);
}

std::span<const float> Speculator::decode(Token token) {
  if (lookup_) lookup_->append(token);
  if (used_ < batch_.size() && batch_[used_] == token) {
    ++guesses_.accepted;
  } else {
    decoder_.state().truncate(position_);
    batch_.clear();
    used_ = 0;
    const size_t count = guesses_worth_making();
    if (count == 0) {
      const std::span<const float> logits = decoder_.decode(token);
      ++position_;
      return logits;
    }
    run_with_guesses(token, count);
  }
  ++position_;
  return logits_.span().subspan(used_++ * vocabulary_, vocabulary_);
}

// The count that gives the most tokens for the time. The answer's token limit plays no part: a batch's size changes
// its rounding, and an answer that is cut short should be the start of the longer one.
size_t Speculator::guesses_worth_making() const {
  if (!lookup_) return 0;
  size_t best = 0, count = 0;
  float best_speedup = least_speedup, all_right = 1, expected_tokens = 1;
  for (size_t pass = 0; pass < guessing_passes.size(); ++pass) {
    if (position_ + guessing_passes[pass] > decoder_.seamless_length()) break;
    while (1 + count < guessing_passes[pass]) {
      all_right *= lookup_->chance(count++);
      expected_tokens += all_right;
    }
    if (const float speedup = expected_tokens / costs_[pass]; speedup > best_speedup) {
      best_speedup = speedup;
      best = count;
    }
  }
  return best;
}

void Speculator::run_with_guesses(Token token, size_t count) {
  batch_.push_back(token);
  for (size_t ahead = 0; ahead < count; ++ahead) batch_.push_back(lookup_->guess(ahead));
  const double start = now_seconds();
  const Traffic before = decoder_.traffic();
  decoder_.feed(batch_, Reading::selected, logits_.span().first(batch_.size() * vocabulary_));
  guesses_.made += count;
  guesses_.seconds += now_seconds() - start;
  guesses_.bytes += (decoder_.traffic() - before).bytes();
}

}  // namespace hotrow
