#pragma once

#include "runtime/decoder/decoder.h"
#include "runtime/generation/generation.h"

namespace hotrow {

// A whole answer, and what it cost.
struct Turn {
  Reply reply;
  std::vector<TokenLogprobs> logprobs;
  std::vector<Token> tokens;
  Ending ending;
  size_t prompt_tokens = 0;
  size_t decoded_tokens = 0;  // those of the answer that went through the model
  Traffic decode_traffic;
  // The part of decoding that was passes with draft tokens. Bytes are counted for each token, though most are shared.
  double speculative_seconds = 0;
  uint64_t speculative_bytes = 0;
};

// Runs one Generation after another on a decoder. What a prompt shares with the last one and its answer stays in the
// KV cache.
class Session {
 public:
  // The first three must outlive it, and nothing else may use the decoder.
  Session(const Model& model, const Tokenizer& tokenizer, Decoder& decoder, Speculation speculation);

  // Hands `emit` the text as it comes. `interrupted` is asked after each token, and between the batches of a prompt;
  // once true, it must stay so. A prompt that does not fit the context throws PromptTooLong.
  Turn answer(const ChatPrompt& prompt, const GenerationOptions& options, FunctionRef<void(const Reply&)> emit,
              FunctionRef<bool()> interrupted);

 private:
  std::span<float> logits_for(size_t tokens) const { return logits_.span().first(tokens * rules_.vocabulary); }
  size_t reuse_cache(std::span<const Token> prompt);
  void prefill_batch(std::span<const Token> prompt);
  void decode_pass(Generation& generation, Turn& turn, FunctionRef<bool(Piece)> emit);

  TokenRules rules_;
  Decoder& decoder_;
  Speculation speculation_;
  Buffer<float> logits_;  // [longest_pass, vocabulary]
};

}  // namespace hotrow
