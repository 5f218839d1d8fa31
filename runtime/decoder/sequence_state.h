#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "runtime/base/token.h"
#include "runtime/decoder/cache_layout.h"
#include "runtime/decoder/page_pool.h"
#include "runtime/decoder/recurrent_state.h"

namespace hotrow {

// Before a sequence writes to a page that it shares, it gets a copy. Each layer of the group must make it, in order.
struct PageCopy {
  size_t group;
  Page from;
  Page to;
};

// One sequence's tokens, and the KV pages and recurrent state that hold what the model made of them. Only the
// constructor allocates.
class SequenceState {
 public:
  // All must outlive it. There is a pool of pages for each group.
  SequenceState(const CacheLayout& layout, std::span<PagePool> pools, PagePool& states);
  SequenceState(SequenceState&&) = default;

  std::span<const Token> tokens() const { return tokens_; }
  size_t size() const { return tokens_.size(); }
  // One for each page_tokens positions; no_page where a window has moved on.
  std::span<const Page> pages(size_t group) const { return tables_[group]; }
  const RecurrentState& recurrent() const { return recurrent_; }

  // The greatest length, up to `length`, from which it could go on. Behind a window, or behind the end of a
  // recurrent model's sequence, that is a checkpoint or 0.
  size_t reachable(size_t length) const;
  // The same, of the tokens that `prefix` starts with.
  size_t reusable(std::span<const Token> prefix) const;

  // Goes back to reachable(length), and returns that.
  size_t truncate(size_t length);
  void release();
  // Becomes the start of `source`, up to source.reachable(length), which it returns. They share their pages.
  size_t fork(const SequenceState& source, size_t length);
  // Keeps what is needed to come back to `length`, which it may not have reached yet. When checkpoints pass their
  // limit, the first and the latest are the last to go.
  void checkpoint(size_t length);
  std::span<const size_t> checkpoints() const { return checkpoints_; }
  // At the end of `prompt`, and of each message in it: the next prompt is likely to depart from it there. If the
  // same prompt comes again, its last `rerun` tokens will be run again.
  void checkpoint_messages(std::span<const Token> prompt, std::span<const Token> message_ends, size_t rerun = 1);

  // The tokens that will come after `length` are a draft, so that each length from there on stays reachable. At most
  // CacheLayout::most_draft_tokens() may be under way.
  void begin_draft(size_t length) { draft_start_ = length; }
  size_t draft_start() const { return draft_start_; }  // SIZE_MAX if there is none
  // For its next token and a draft after that, if no other sequence has one.
  size_t room_for_pass() const {
    return std::min(seamless_length() - std::min(size(), seamless_length()), 1 + layout_.most_draft_tokens());
  }
  // As truncate(), after which what is left is no draft.
  size_t end_draft(size_t length);

  // LongRoPE turns all the tokens of a long sequence by other angles, so its pages and a short one's do not mix.
  bool has_long_rope() const { return long_rope_; }
  bool suits(size_t length) const { return long_rope_ == (length > layout_.short_rope_limit); }
  // The length to which it can grow without being computed again: the context, or the limit of the short factors.
  size_t seamless_length() const;
  // Prepares for logits at this length, and starts afresh if it does not suit that.
  void expect(size_t length);

  // For KvCache, as a batch starts.
  void append(Token token, std::vector<PageCopy>& copies, std::vector<StateUpdate>& updates);
  void drop_old_pages();

 private:
  void cut(size_t length);
  size_t drop_unneeded_pages(size_t group);
  void drop_checkpoint(size_t among);

  const CacheLayout& layout_;
  std::span<PagePool> pools_;
  std::vector<Token> tokens_;
  std::vector<std::vector<Page>> tables_;  // [groups]
  std::vector<size_t> checkpoints_;        // lengths, ascending
  std::vector<size_t> window_starts_;      // [groups] the first page of the window, when pages were last dropped
  RecurrentState recurrent_;
  size_t draft_start_ = SIZE_MAX;
  bool long_rope_ = false;
};

}  // namespace hotrow
