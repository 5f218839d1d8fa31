#include "runtime/decoder/generation.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/text/text_stream.h"

namespace hotrow {

std::vector<Token> ids_without_tokens(const Tokenizer& tokenizer, size_t vocabulary) {
  std::vector<Token> ids;
  for (Token id = 0; static_cast<size_t>(id) < vocabulary; ++id) {
    if (!tokenizer.has_token(id)) ids.push_back(id);
  }
  return ids;
}

Generation generate(const Model& model, const Tokenizer& tokenizer, Decoder& decoder, std::span<const Token> prompt,
                    size_t max_tokens, const SamplerOptions& sampling, const Speculation& speculation,
                    FunctionRef<void(std::string_view)> emit) {
  if (prompt.empty()) throw UsageError("the prompt has no tokens", "give some text with -p or -f");
  if (decoder.position() + prompt.size() > decoder.context()) {
    throw Error(fmt::format("the prompt has {} tokens, and the context holds {}", prompt.size(), decoder.context()),
                fmt::format("shorten the prompt, or raise -c (this model allows {})", model.config.max_context));
  }
  const std::vector<Token> ends = end_tokens(model, tokenizer);
  Sampler sampler(sampling, model.config.vocabulary, ids_without_tokens(tokenizer, model.config.vocabulary));
  TextStream stream(tokenizer, starts_text(tokenizer, prompt));
  Generation result;
  result.tokens.reserve(std::min(max_tokens, decoder.context()));

  const double start = now_seconds();
  std::span<const float> logits = decoder.prefill(prompt);
  for (const Token token : prompt) sampler.accept(token);
  Speculator speculator(decoder, model.config.vocabulary, prompt, speculation);
  result.prefill_seconds = now_seconds() - start;
  const Traffic before = decoder.traffic();
  while (result.tokens.size() < max_tokens) {
    const Token token = sampler.sample(logits);
    if (std::find(ends.begin(), ends.end(), token) != ends.end()) {
      result.reason = StopReason::end_of_text;
      break;
    }
    result.tokens.push_back(token);
    sampler.accept(token);
    emit(stream.push(token));
    if (result.tokens.size() == max_tokens) break;
    if (speculator.position() == decoder.context()) {
      result.reason = StopReason::context_full;
      break;
    }
    logits = speculator.decode(token);
    ++result.decoded_tokens;
  }
  emit(stream.finish());
  result.decode_seconds = now_seconds() - start - result.prefill_seconds;
  result.decode_traffic = decoder.traffic() - before;
  result.guesses = speculator.guesses();
  return result;
}

}  // namespace hotrow
