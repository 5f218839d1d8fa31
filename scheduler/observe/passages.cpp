#include "scheduler/observe/passages.h"

#include <algorithm>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/decoder/decoder.h"

namespace hotrow {

Passages::Passages(std::span<const std::string_view> texts, const Tokenizer& tokenizer, const ModelConfig& config)
    : config_(config) {
  size_t total = 0;
  for (const std::string_view text : texts) {
    std::vector<Token> tokens = tokenizer.encode(text);
    tokens.resize(std::min({tokens.size(), max_tokens, config.max_context}));
    require_in_vocabulary(config, tokens);
    if (tokens.empty()) continue;
    starts_.push_back(std::exchange(total, total + tokens.size()));
    texts_.push_back(std::move(tokens));
  }
  if (total == 0) throw Error("the tokenizer finds no tokens in the calibration text", "run this model with --exact");
  residuals_.resize(total * config.width);
}

void Passages::run(cpu::Device& device, size_t passage, Batch batch, FunctionRef<void()> steps) {
  const size_t width = config_.width;
  float* saved = &residuals_[starts_[passage] * width];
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
  run(device, passage, {.reading = reading}, [&] { run_layers(device.model(), device, layer, layer + 1); });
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
