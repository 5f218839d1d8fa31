#pragma once

#include "runtime/decoder/batch.h"
#include "runtime/decoder/sequence_state.h"

namespace hotrow {

// A backend's sequences, and the pools from which they take pages and recurrent states. It only keeps account: the
// device that runs a layer's mixer has that layer's bytes.
class KvCache {
 public:
  explicit KvCache(CacheLayout layout);
  KvCache(const KvCache&) = delete;

  const CacheLayout& layout() const { return layout_; }
  SequenceState& sequence(size_t index) { return sequences_[index]; }
  const SequenceState& sequence(size_t index) const { return sequences_[index]; }
  const PagePool& pool(size_t group) const { return pools_[group]; }
  const PagePool& state_pool() const { return state_pool_; }

  // Of the one pool that can run out, which is that of the layers without a window. SIZE_MAX if it cannot.
  size_t free_pages() const;
  // How many of those the sequence would take for `count` more tokens.
  size_t pages_to_append(size_t sequence, size_t count) const;

  // Appends the batch's tokens, for which there must be pages. A token takes the place of any that is at its position,
  // and of those after it; that position must be reachable.
  void begin(const Batch& batch);
  // What that calls for, before any of the tokens is written.
  std::span<const PageCopy> copies() const { return copies_; }
  // One for each of its tokens, if the model is recurrent.
  std::span<const StateUpdate> state_updates() const { return state_updates_; }

 private:
  CacheLayout layout_;
  std::vector<PagePool> pools_;  // [groups]
  PagePool state_pool_;
  std::vector<SequenceState> sequences_;
  std::optional<size_t> scarce_group_;
  std::vector<PageCopy> copies_;
  std::vector<StateUpdate> state_updates_;
};

}  // namespace hotrow
