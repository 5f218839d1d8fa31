#pragma once

#include <optional>

#include "runtime/base/function_ref.h"
#include "runtime/chat/chat_template.h"
#include "runtime/constraint/constraint.h"
#include "runtime/decoder/speculator.h"
#include "runtime/model/model.h"
#include "runtime/sampling/sampler.h"

namespace hotrow {

struct Turn {
  enum class End { end_of_text, token_limit, context_full, interrupted };

  End end = End::interrupted;
  size_t prompt_tokens = 0;
  size_t cached_tokens = 0;  // of the prompt
  size_t answer_tokens = 0;
  double prefill_seconds = 0;
  double decode_seconds = 0;
  Guesses guesses;
};

// Answers one prompt after another. What a prompt shares with the last one and its answer stays in the KV cache.
class Session {
 public:
  // All three must outlive it, and nothing else may use the decoder.
  Session(const Model& model, const Tokenizer& tokenizer, Decoder& decoder);

  // Hands each token but the end token to `emit`. `interrupted` is asked between steps, in a long prompt too.
  // A prompt that does not fit the context is a UsageError.
  Turn answer(const ChatPrompt& prompt, size_t max_tokens, const SamplerOptions& sampling,
              const Speculation& speculation, FunctionRef<void(Token)> emit, FunctionRef<bool()> interrupted);

 private:
  std::span<const float> prefill(std::span<const Token> prompt, Turn& turn, FunctionRef<bool()> interrupted);

  const Model& model_;
  const Tokenizer& tokenizer_;
  Decoder& decoder_;
  std::vector<Token> end_tokens_, banned_;
  std::optional<TokenTrie> trie_;  // made for the first prompt that has a grammar
};

}  // namespace hotrow
