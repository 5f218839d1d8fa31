#include "runtime/decoder/decoder.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace hotrow {

void run_layer(const ModelConfig& config, Backend& backend, size_t layer) {
  backend.normalize(layer, Branch::attention);
  backend.multiply(layer, Role::qkv);
  backend.attend(layer);
  backend.multiply(layer, Role::attention_out);

  backend.normalize(layer, Branch::ffn);
  if (config.has_router()) backend.route(layer);
  backend.multiply(layer, Role::gate_up);
  backend.activate(layer);
  backend.multiply(layer, Role::down);
}

void run_batch(const ModelConfig& config, Backend& backend, const Batch& batch) {
  backend.run(batch, [&] {
    backend.embed();
    for (size_t layer = 0; layer < config.layers; ++layer) run_layer(config, backend, layer);
    if (!batch.logits.empty()) backend.predict();
  });
}

void require_in_vocabulary(const ModelConfig& config, std::span<const Token> tokens) {
  for (const Token token : tokens) {
    if (token >= 0 && static_cast<size_t>(token) < config.vocabulary) continue;
    throw Error(fmt::format("token {} is outside the model's vocabulary of {}", token, config.vocabulary),
                "check that tokenizer.json and the weights come from the same model");
  }
}

Decoder::Decoder(const ModelConfig& config, Backend& backend)
    : config_(config), backend_(backend), logits_(config.vocabulary) {}

std::span<const float> Decoder::prefill(std::span<const Token> tokens) {
  feed(tokens, Reading::every_row, logits_.span());
  return logits_.span();
}

std::span<const float> Decoder::decode(Token token) {
  feed({&token, 1}, Reading::selected, logits_.span());
  return logits_.span();
}

void Decoder::feed(std::span<const Token> tokens, Reading reading, std::span<float> logits, size_t batch_size) {
  const size_t vocabulary = config_.vocabulary;
  if (logits.size() > tokens.size() * vocabulary) throw std::invalid_argument("more logits than tokens");
  if (position_ + tokens.size() > context()) {
    throw Error(fmt::format("{} tokens do not fit the context of {}", position_ + tokens.size(), context()),
                "raise -c, or use less text");
  }
  require_in_vocabulary(config_, tokens);
  while (!tokens.empty()) {
    // Equal batches: a short last one would read all the weights for a few tokens.
    const size_t count = divide_up(tokens.size(), divide_up(tokens.size(), std::min(batch_size, backend_.max_batch())));
    const size_t later = std::min(logits.size(), (tokens.size() - count) * vocabulary);
    run_batch(config_, backend_, {tokens.first(count), position_, reading, logits.first(logits.size() - later)});
    position_ += count;
    tokens = tokens.subspan(count);
    logits = logits.last(later);
  }
}

}  // namespace hotrow
