#include "runtime/decoder/decoder.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"

namespace hotrow {

void require_in_vocabulary(const ModelConfig& config, std::span<const Token> tokens) {
  for (const Token token : tokens) {
    if (token >= 0 && static_cast<size_t>(token) < config.vocabulary) continue;
    throw Error(fmt::format("token {} is outside the model's vocabulary of {}", token, config.vocabulary),
                "check that tokenizer.json and the weights come from the same model");
  }
}

Decoder::Decoder(const ModelConfig& config, Backend& backend, size_t sequence)
    : config_(config), backend_(backend), sequence_(sequence), logits_(config.vocabulary) {
  state().release();
}

std::span<const float> Decoder::prefill(std::span<const Token> tokens) {
  feed(tokens, Reading::every_row, logits_.span());
  return logits_.span();
}

std::span<const float> Decoder::decode(Token token) {
  feed({&token, 1}, Reading::selected, logits_.span());
  return logits_.span();
}

void Decoder::feed(std::span<const Token> tokens, Reading reading, std::span<float> logits, size_t batch_size) {
  if (logits.size() > tokens.size() * config_.vocabulary) throw std::invalid_argument("more logits than tokens");
  const size_t length = position() + tokens.size();
  if (length > context()) {
    throw Error(fmt::format("{} tokens do not fit the context of {}", length, context()), "raise -c, or use less text");
  }
  require_in_vocabulary(config_, tokens);
  if (length > state().seamless_length()) {
    const std::vector<Token> earlier(state().tokens().begin(), state().tokens().end());
    state().expect(length);
    run(earlier, Reading::every_row, {}, SIZE_MAX);
  }
  run(tokens, reading, logits, batch_size);
}

void Decoder::run(std::span<const Token> tokens, Reading reading, std::span<float> logits, size_t batch_size) {
  const Batch all{
      .tokens = tokens, .position = position(), .reading = reading, .logits = logits, .sequence = sequence_};
  all.for_each_part(std::min(batch_size, backend_.max_batch()), config_.vocabulary, [&](const Batch& batch) {
    try {
      backend_.run(batch);
    } catch (...) {
      state().truncate(batch.position);  // their pages may be unwritten
      throw;
    }
  });
}

}  // namespace hotrow
