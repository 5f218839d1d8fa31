#pragma once

#include <map>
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
  size_t tokens() const { return tokens_; }
  // All that passes from layer to layer: the residuals, then the keys and values of each layer that shares its cache.
  std::span<float> state() { return state_; }
  std::span<float> residuals() { return state().first(tokens_ * config_.residual_floats()); }
  // The passage's keys and values that the layer shares or reads, or null. `state` may also be a gradient of state().
  RowsView shared_rows(std::span<float> state, size_t layer, size_t passage) const;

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
  std::vector<size_t> starts_;  // [passages] the first token's index among the tokens of all
  size_t tokens_ = 0;
  std::map<size_t, size_t> shared_starts_;  // by layer, in state_
  std::vector<float> state_;
};

}  // namespace hotrow
