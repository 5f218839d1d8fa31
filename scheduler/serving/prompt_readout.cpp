#include "scheduler/serving/prompt_readout.h"

#include <utility>

namespace hotrow::serving {

void PromptReadout::take(std::span<const float> row, const Tokenizer& tokenizer) {
  const bool is_last = ++taken_ == prompt_.size();
  if (job_.readout == Readout::logprobs) {
    if (is_last) return;
    const float normalizer = log_sum_exp(row);
    const Token next = prompt_[taken_];
    result_.prompt_logprobs.push_back(
        {{next, row[next] - normalizer},
         top_logprobs(tokenizer, row, normalizer, job_.options.top_logprobs.value_or(0))});
  } else if (is_last || job_.readout == Readout::mean_state) {
    result_.embedding.resize(row.size());
    for (size_t i = 0; i < row.size(); ++i) result_.embedding[i] += row[i];
  }
}

Piece PromptReadout::finish() { return std::exchange(result_, {}); }

}  // namespace hotrow::serving
