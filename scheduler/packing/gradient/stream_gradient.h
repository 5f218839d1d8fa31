#pragma once

#include "cpu/stream_mixer.h"

namespace hotrow {

// The backward pass of a StreamSpec, around one branch or the head at a time. Each view has a row for each token.
class StreamGradient {
 public:
  // Both must outlive it.
  StreamGradient(cpu::Team& team, const Model& model, size_t max_tokens);

  // `streams` is the residual before the branch, and `gradient` is that after it. Returns the gradient at the branch's
  // output.
  RowsView enter_branch(size_t layer, Branch branch, RowsView streams, size_t tokens, RowsView gradient);
  // For each part of the branch's output.
  void add_output(RowsView output, RowsView gradient) const;
  void enter_head(RowsView streams, size_t tokens);
  // Zeros at first. Callers add the gradient at the input of the branch or the head.
  RowsView at_input() const { return at_input_; }
  // Adds to `gradient` what passes through that input, and through the weights of the output.
  void leave(RowsView gradient) const;

 private:
  void enter(const std::vector<float>& norm, const StreamMatrices& matrices, RowsView streams, size_t tokens);
  void back_through_mean(size_t token) const;

  cpu::Team& team_;
  const Model& model_;
  const ModelConfig& config_;
  cpu::StreamMixer mixer_;
  const std::vector<float>* norm_ = nullptr;
  StreamMatrices matrices_;
  RowsView streams_;
  size_t tokens_ = 0;
  Rows at_output_, at_input_;  // [width]
  Rows at_projected_;          // [rank + count]
  Rows at_normed_, at_gates_;  // [the residual's floats]
};

}  // namespace hotrow
