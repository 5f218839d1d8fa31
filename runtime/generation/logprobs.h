#pragma once

#include <span>
#include <vector>

#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

constexpr size_t max_top_logprobs = 20;

// A token's log-probability as the model gives it: before penalties, constraints and temperature.
struct Logprob {
  Token token;
  float value;
};

// Of one position in an answer.
struct TokenLogprobs {
  Logprob sampled;
  std::vector<Logprob> top;  // the likeliest first
};

// What log-softmax subtracts from each logit.
float log_sum_exp(std::span<const float> logits);

// The `count` likeliest tokens. `normalizer` is log_sum_exp(logits).
std::vector<Logprob> top_logprobs(const Tokenizer& tokenizer, std::span<const float> logits, float normalizer,
                                  size_t count);

}  // namespace hotrow
