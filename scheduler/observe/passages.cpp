#include "scheduler/observe/passages.h"

#include <algorithm>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/decoder/decoder.h"

namespace hotrow {

Passages::Passages(std::span<const std::string_view> texts, const Tokenizer& tokenizer, const ModelConfig& config)
    : config_(config) {
  for (const std::string_view text : texts) {
    std::vector<Token> tokens = tokenizer.encode(text);
    tokens.resize(std::min({tokens.size(), max_tokens, config.max_context}));
    require_in_vocabulary(config, tokens);
    if (tokens.empty()) continue;
    starts_.push_back(std::exchange(tokens_, tokens_ + tokens.size()));
    texts_.push_back(std::move(tokens));
  }
  if (tokens_ == 0) throw Error("the tokenizer finds no tokens in the calibration text", "run this model with --exact");
  size_t floats = tokens_ * config.residual_floats();
  for (const LayerSpec& layer : config.specs) {
    if (!config.shares_cache(layer.index)) continue;
    shared_starts_[layer.index] = floats;
    floats += tokens_ * 2 * layer.attention().keys();
  }
  state_.resize(floats);
}

RowsView Passages::shared_rows(std::span<float> state, size_t layer, size_t passage) const {
  if (shared_starts_.empty()) return {};
  const AttentionSpec& attention = config_.specs[layer].attention();
  const auto found = shared_starts_.find(attention.cache_source.value_or(layer));
  if (found == shared_starts_.end()) return {};
  const size_t stride = 2 * attention.keys();
  return {&state[found->second + starts_[passage] * stride], stride};
}

void Passages::run(cpu::Device& device, size_t passage, Batch batch, FunctionRef<void()> steps) {
  const size_t width = config_.residual_floats();
  float* saved = &state_[starts_[passage] * width];
  for (size_t t = 0; t < length(passage); ++t) std::copy_n(saved + t * width, width, device.residual(t).data());
  batch.tokens = texts_[passage];
  device.begin(batch);
  steps();
  for (size_t t = 0; t < length(passage); ++t) std::copy_n(device.residual(t).data(), width, saved + t * width);
}

void Passages::embed(cpu::Device& device) {
  for (size_t passage = 0; passage < size(); ++passage) run(device, passage, {}, [&] { device.embed(); });
}

void Passages::run_layer(cpu::Device& device, size_t layer, Reading reading) {
  for (size_t passage = 0; passage < size(); ++passage) run_layer(device, layer, passage, reading);
}

void Passages::run_layer(cpu::Device& device, size_t layer, size_t passage, Reading reading) {
  // The device's cache holds one passage at a time, so a layer's shared keys and values are kept here.
  const RowsView shared = shared_rows(state_, layer, passage);
  const std::optional<size_t> source =
      shared.data != nullptr ? config_.specs[layer].attention().cache_source : std::nullopt;
  run(device, passage, {.reading = reading}, [&] {
    if (source) {
      for (size_t t = 0; t < length(passage); ++t) {
        std::copy_n(shared[t], shared.stride, device.keys_and_values(*source, t).data());
      }
      device.restore_cache(*source);
    }
    run_layers(device.model(), device, layer, layer + 1);
  });
  if (shared.data == nullptr || source) return;
  for (size_t t = 0; t < length(passage); ++t) std::ranges::copy(device.keys_and_values(layer, t), shared[t]);
}

std::vector<float> Passages::head_inputs(cpu::Device& device) {
  std::vector<float> inputs;
  for (size_t passage = 0; passage < size(); ++passage) {
    run(device, passage, {}, [&] {
      const RowsView rows = device.head_inputs(length(passage));
      for (size_t t = 0; t < length(passage); ++t)
        inputs.insert(inputs.end(), rows[t], rows[t] + config_.vocabulary_width);
    });
  }
  return inputs;
}

void Passages::predict(cpu::Device& device, size_t passage, std::span<float> logits) {
  run(device, passage, {.logits = logits}, [&] { device.predict(); });
}

}  // namespace hotrow
