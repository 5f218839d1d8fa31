#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "runtime/base/hash.h"
#include "runtime/base/token.h"

namespace hotrow {

// Random bits that follow from the seed, the position and the token alone, so a drafter draws the same ones.
class TokenNoise {
 public:
  TokenNoise(uint64_t seed, uint64_t position) {
    const uint64_t key[] = {seed, position};
    key_ = hash_bytes(std::as_bytes(std::span(key)));
  }

  // SplitMix64 (Steele, Lea and Flood, 2014), without the last step, which leaves the leading 31 bits as they are.
  uint64_t bits(Token token) const {
    uint64_t state = key_ + static_cast<uint64_t>(token) * 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    return (state ^ state >> 27) * 0x94d049bb133111eb;
  }
  double uniform(Token token) const { return (static_cast<double>(bits(token) >> 12) + 0.5) * 0x1p-52; }

 private:
  uint64_t key_;
};

// The token with the best score after Gumbel noise is a sample of the scores' softmax.
class GumbelRace {
 public:
  GumbelRace(const TokenNoise& noise, float best_score, float temperature)
      : noise_(noise), best_score_(best_score), temperature_(temperature) {}

  // Returns the score with its noise. A token that is sure to lose by far keeps a bound, which spares two logarithms.
  float enter(Token token, float score) {
    // Since -log(u) exceeds 1 - u, each leading one of the bits allows log(2) more noise.
    const float bound = plain(score) + static_cast<float>(std::countl_one(noise_.bits(token)) + 1) * log_2;
    if (bound < leading_ - far) return bound;
    const float noisy = plain(score) + static_cast<float>(-std::log(-std::log(noise_.uniform(token))));
    leading_ = std::max(leading_, noisy);
    return noisy;
  }

  // With smaller bits, a token of at most this score is sure to lose by far.
  uint64_t least_bits_to_contend(float score) const {
    const float ones = std::clamp((leading_ - far - plain(score)) / log_2 - 1, 0.F, 63.F);
    return ~(UINT64_MAX >> static_cast<int>(ones));
  }

 private:
  static constexpr float far = 6, log_2 = 0.6932F;  // rounded up

  float plain(float score) const { return (score - best_score_) / temperature_; }

  TokenNoise noise_;
  float best_score_;
  float temperature_;
  float leading_ = -INFINITY;
};

}  // namespace hotrow
