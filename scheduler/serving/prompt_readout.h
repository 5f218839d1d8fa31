#pragma once

#include "scheduler/serving/job.h"

namespace hotrow::serving {

// Gathers what a job wants of each of a prompt's tokens, while that is prefilled.
class PromptReadout {
 public:
  // Both must outlive it.
  PromptReadout(const Job& job, std::span<const Token> prompt) : job_(job), prompt_(prompt) {}

  bool wants(size_t position) const {
    return job_.readout != Readout::none && position >= taken_ && position < prompt_.size();
  }
  // Of each position that it wants, in order: the logits, or for an embedding the final state.
  void take(std::span<const float> row, const Tokenizer& tokenizer);
  // Empty after the first time.
  Piece finish();

 private:
  const Job& job_;
  std::span<const Token> prompt_;
  size_t taken_ = 0;
  Piece result_;
};

}  // namespace hotrow::serving
