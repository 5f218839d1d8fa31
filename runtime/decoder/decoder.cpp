#include "runtime/decoder/decoder.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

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

// Equal batches: a short last one would read all the weights for a few tokens.
size_t Decoder::first_batch(size_t count, size_t batch_size) const {
  return divide_up(count, divide_up(count, std::min(batch_size, backend_.max_batch())));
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
  while (!tokens.empty()) {
    const size_t count = first_batch(tokens.size(), batch_size);
    const size_t later = std::min(logits.size(), (tokens.size() - count) * config_.vocabulary), start = position();
    try {
      backend_.run({.tokens = tokens.first(count),
                    .position = start,
                    .reading = reading,
                    .logits = logits.first(logits.size() - later),
                    .sequence = sequence_});
    } catch (...) {
      state().truncate(start);  // their pages may be unwritten
      throw;
    }
    tokens = tokens.subspan(count);
    logits = logits.last(later);
  }
}

}  // namespace hotrow
