#pragma once

#include <optional>

#include "runtime/decoder/decoder.h"
#include "runtime/decoder/prompt_lookup.h"

namespace hotrow {

// The passes that carry guesses have a token and 3 or 7 of them, since the kernels take tokens in fours.
constexpr std::array<size_t, 2> guessing_passes = {4, 8};

// How long each of those takes, in passes of one token. Constants and never timings, so that a seed repeats its answer.
using PassCosts = std::array<float, guessing_passes.size()>;
// Empty for no guessing.
using Speculation = std::optional<PassCosts>;

struct Guesses {
  size_t made = 0;
  size_t accepted = 0;
  // Of the passes that had any. Their bytes are counted for each token, though its rows are mostly shared.
  double seconds = 0;
  uint64_t bytes = 0;
};

// Decodes one answer, with likely next tokens riding along in each pass. When the caller's next token is the one that
// was guessed, its logits are there already. The caller samples as ever, so guesses cannot change the distribution.
// Only the constructor allocates.
class Speculator {
 public:
  // `decoder` has been given `prompt`, and nothing else may use it until this is destroyed.
  Speculator(Decoder& decoder, size_t vocabulary, std::span<const Token> prompt, const Speculation& speculation);
  Speculator(const Speculator&) = delete;
  // Leaves the decoder with the tokens that decode() was given, and no guess.
  ~Speculator() { decoder_.state().truncate(position_); }

  size_t position() const { return position_; }
  const Guesses& guesses() const { return guesses_; }

  // As Decoder::decode(). The context must have room.
  std::span<const float> decode(Token token);

 private:
  size_t guesses_worth_making() const;
  void run_with_guesses(Token token, size_t count);

  Decoder& decoder_;
  size_t vocabulary_;
  PassCosts costs_{};
  std::optional<PromptLookup> lookup_;
  size_t position_;
  std::vector<Token> batch_;  // the last pass's token and its guesses
  size_t used_ = 0;           // of those
  Buffer<float> logits_;      // [tokens of a pass, vocabulary]
  Guesses guesses_;
};

}  // namespace hotrow
