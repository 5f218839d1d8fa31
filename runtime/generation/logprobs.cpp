#include "runtime/generation/logprobs.h"

#include <algorithm>
#include <cmath>

namespace hotrow {

float log_sum_exp(std::span<const float> logits) {
  const float peak = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - peak);
  return peak + static_cast<float>(std::log(total));
}

std::vector<Logprob> top_logprobs(const Tokenizer& tokenizer, std::span<const float> logits, float normalizer,
                                  size_t count) {
  std::vector<Logprob> top;
  for (Token token = 0; count > 0 && static_cast<size_t>(token) < logits.size(); ++token) {
    const float value = logits[token] - normalizer;
    const bool is_full = top.size() == count;
    if ((is_full && value <= top.back().value) || !tokenizer.has_token(token)) continue;
    if (is_full) top.pop_back();
    top.insert(std::ranges::find_if(top, [&](Logprob other) { return other.value < value; }), {token, value});
  }
  return top;
}

}  // namespace hotrow
