#pragma once

#include <span>

#include "cpu/team.h"

namespace hotrow {

// How far a model's next-token distributions are from a reference's, summed over tokens.
// The first tokens of a text are easier than real use: they are sinks, or attend mostly to sinks. So only this many of
// the last are scored.
constexpr size_t scored_tokens(size_t length) { return length - length / 8; }

struct Comparison {
  size_t tokens = 0;
  double kl = 0;
  size_t same_best = 0;

  double mean_kl() const { return kl / static_cast<double>(tokens); }
  Comparison& operator+=(const Comparison& other);
};

// Both are [tokens, vocabulary].
Comparison compare_logits(cpu::Team& team, std::span<const float> reference, std::span<const float> actual,
                          size_t vocabulary);
// The middle token's, for comparing devices: rounding may send a token to another expert on each.
double median_kl(cpu::Team& team, std::span<const float> reference, std::span<const float> actual, size_t vocabulary);

}  // namespace hotrow
