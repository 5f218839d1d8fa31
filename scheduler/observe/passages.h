#pragma once

#include <vector>

#include "cpu/device.h"
#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

// Short texts taken through a model a layer at a time, so that only one layer's weights need be in memory.
class Passages {
 public:
  static constexpr size_t max_tokens = 256;  // in each

  Passages(std::span<const std::string_view> texts, const Tokenizer& tokenizer, const ModelConfig& config);

  size_t size() const { return texts_.size(); }
  size_t length(size_t passage) const { return texts_[passage].size(); }
  size_t start(size_t passage) const { return starts_[passage]; }  // among the tokens of all
  size_t tokens() const { return residuals_.size() / config_.width; }
  std::span<float> residuals() { return residuals_; }  // [tokens, width], between two layers

  void embed(cpu::Device& device);
  void run_layer(cpu::Device& device, size_t layer, Reading reading = Reading::selected);
  void run_layer(cpu::Device& device, size_t layer, size_t passage, Reading reading = Reading::selected);
  std::vector<float> head_inputs(cpu::Device& device);  // [tokens, vocabulary_width]
  // `logits` is [n, vocabulary], for the passage's last n tokens.
  void predict(cpu::Device& device, size_t passage, std::span<float> logits);

 private:
  void run(cpu::Device& device, size_t passage, Batch batch, FunctionRef<void()> steps);

  const ModelConfig& config_;
  std::vector<std::vector<Token>> texts_;
  std::vector<size_t> starts_;  // [passages] the first token's index in residuals_
  std::vector<float> residuals_;
};

}  // namespace hotrow
