#pragma once

#include "runtime/decoder/hidden_states.h"
#include "runtime/generation/drafted_backend.h"

namespace hotrow {

// A model's backend, and that of a drafter which follows it: a small model, or the model's MTP head. The drafter has
// the same sequences. It prefills when the model does, and takes other tokens when it is next asked for a draft.
//
// A head's entry i is made of the model's hidden state i and token i + 1, so its sequences are a token shorter.
class FollowedBackend final : public DraftedBackend {
 public:
  // The backends must outlive it. `vocabulary` is the model's.
  FollowedBackend(Backend& model, size_t vocabulary, Backend& drafter, const Model& drafters_model);

  void run(const Batch& batch) override;
  size_t fork(size_t sequence, size_t source, size_t length) override;
  // Empty if the drafter has no room, or is still far behind.
  std::span<const float> draft_logits(size_t sequence, std::span<const Token> text, size_t drafted) override;
  size_t backlog(size_t sequence, size_t text_size) const override;
  uint64_t host_bytes() const override;

 private:
  size_t entries_for(size_t tokens) const { return tokens - std::min<size_t>(tokens, hidden_ ? 1 : 0); }
  SequenceState& drafted_state(size_t sequence) const { return drafter_.cache().sequence(sequence); }
  void run_for_hidden_states(const Batch& batch);
  void follow_prefill(size_t sequence, bool batch_invariant);
  bool make_room(size_t sequence, size_t entries);
  // Gives the drafter what it lacks of `text`, by the reading, sequence and logits of `like`.
  void feed(std::span<const Token> text, const Batch& like, bool continues_draft);

  Backend& drafter_;
  size_t vocabulary_;
  size_t drafters_vocabulary_;
  size_t width_;                        // of a hidden state
  std::optional<HiddenStates> hidden_;  // for a head
  std::vector<size_t> settled_;         // [sequences] the drafter's entries that are of the model's text
  std::vector<size_t> unfollowed_;  // [sequences] the first of them that it did not prefill with the model, or SIZE_MAX
  std::vector<bool> prefilled_;     // [sequences] in the batch under way
  std::vector<Token> tokens_;       // [the drafter's batch]
  Buffer<float> hidden_rows_;       // [either's batch, width]
  Buffer<float> heads_own_rows_;    // [the drafter's batch, width]
  size_t last_own_row_ = 0;
  Buffer<float> logits_;  // [the larger vocabulary]
};

}  // namespace hotrow
