#pragma once

#include <vector>

#include "runtime/base/buffer.h"
#include "runtime/decoder/backend.h"
#include "runtime/decoder/layer_steps.h"

namespace hotrow {

void require_in_vocabulary(const ModelConfig& config, std::span<const Token> tokens);

// Runs one of a backend's sequences, which it starts afresh.
class Decoder {
 public:
  Decoder(const ModelConfig& config, Backend& backend, size_t sequence = 0);

  SequenceState& state() const { return backend_.cache().sequence(sequence_); }
  size_t sequence() const { return sequence_; }
  size_t position() const { return state().size(); }
  size_t context() const { return backend_.context(); }
  Traffic traffic() const { return backend_.traffic(); }

  // Appends tokens, and returns the logits after the last one. They are valid until the next call.
  std::span<const float> prefill(std::span<const Token> tokens);
  std::span<const float> decode(Token token);

  // Appends tokens in batches of at most `batch_size`. `logits` is [n, vocabulary], for the last n of them.
  void feed(std::span<const Token> tokens, Reading reading, std::span<float> logits, size_t batch_size = SIZE_MAX);
  // How many of `count` tokens feed() puts in its first batch.
  size_t first_batch(size_t count) const { return Batch::first_part(count, backend_.max_batch()); }

 private:
  void run(std::span<const Token> tokens, Reading reading, std::span<float> logits, size_t batch_size);

  const ModelConfig& config_;
  Backend& backend_;
  size_t sequence_;
  Buffer<float> logits_;  // [vocabulary]
};

}  // namespace hotrow
