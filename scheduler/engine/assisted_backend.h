#pragma once

#include "runtime/generation/drafted_backend.h"
#include "runtime/generation/speculator.h"
#include "scheduler/engine/devices.h"

namespace hotrow {

// A Gemma 4 model with its assistant. That has no cache: it attends over the model's, on the host, and every token of a
// draft takes the position of the answer's last. Its input is a token's embedding and the hidden state before it.
class AssistedBackend final : public DraftedBackend {
 public:
  // Both are loaded, and everything must outlive this.
  AssistedBackend(const Model& model, const Devices& devices, const Model& assistant, const Devices& assistants_devices,
                  cpu::Team& team);

  void run(const Batch& batch) override;
  size_t fork(size_t sequence, size_t source, size_t length) override;
  std::span<const float> draft_logits(size_t sequence, std::span<const Token> text, size_t drafted) override;
  uint64_t host_bytes() const override;

 private:
  // A pass may be taken back to any of its tokens.
  static constexpr size_t kept_states = most_drafted_batch;

  size_t row_of(Place place) const { return place.sequence * kept_states + place.position % kept_states; }

  const ModelConfig& config_;
  const Devices& devices_;
  const Devices& assistants_devices_;
  std::vector<size_t> lent_layers_;  // [the assistant's layers]
  cpu::VocabularyProducts embedding_;
  Buffer<float> batch_states_;    // [the model's batch, width]
  Buffer<float> kept_;            // [sequences, kept_states, width]
  std::vector<size_t> kept_for_;  // [sequences, kept_states] the position of each, or SIZE_MAX
  Buffer<float> input_;           // [2, width]
  Buffer<float> logits_;          // [vocabulary]
};

}  // namespace hotrow
