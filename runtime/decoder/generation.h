#pragma once

#include "runtime/base/function_ref.h"
#include "runtime/decoder/speculator.h"
#include "runtime/model/end_tokens.h"
#include "runtime/model/model.h"
#include "runtime/sampling/sampler.h"
#include "runtime/text/tokenizer.h"

namespace hotrow {

enum class StopReason { end_of_text, token_limit, context_full };

struct Generation {
  std::vector<Token> tokens;  // without the one that ended the text
  StopReason reason = StopReason::token_limit;
  double prefill_seconds = 0;
  double decode_seconds = 0;
  size_t decoded_tokens = 0;  // those of the answer that went through the model
  Traffic decode_traffic;
  Guesses guesses;
};

// The tokens that must never be sampled: a vocabulary is often padded beyond the tokenizer.
std::vector<Token> ids_without_tokens(const Tokenizer& tokenizer, size_t vocabulary);

// Continues `prompt` with up to `max_tokens` tokens, handing whole UTF-8 characters to `emit` as they arrive.
Generation generate(const Model& model, const Tokenizer& tokenizer, Decoder& decoder, std::span<const Token> prompt,
                    size_t max_tokens, const SamplerOptions& sampling, const Speculation& speculation,
                    FunctionRef<void(std::string_view)> emit);

}  // namespace hotrow
