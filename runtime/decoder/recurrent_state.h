#pragma once

#include <span>
#include <vector>

#include "runtime/decoder/page_pool.h"

namespace hotrow {

// The state that a token updates, by its number in the pool. If `from` is another, the token first copies that one; or
// clears its own, if `from` is no_page. A device must take a batch's tokens in order, since numbers are reused.
struct StateUpdate {
  Page from;
  Page to;
};

// Which of a pool's states one sequence holds: that after its last token, and snapshots of earlier ones. Like a page, a
// state is shared until it is written. Only the constructor allocates.
class RecurrentState {
 public:
  struct Snapshot {
    size_t length;
    Page state;
  };

  // The pool must outlive it, and have 1 + `limit` states for it, and one for each of up to `most_drafts` tokens.
  RecurrentState(PagePool& pool, size_t limit, size_t most_drafts);

  Page current() const { return current_; }
  std::span<const Snapshot> snapshots() const { return snapshots_; }
  // The latest, up to `length`. Before the first, that of no tokens.
  Snapshot latest_snapshot(size_t length) const;

  // Keeps the current state, which is that of `length` tokens. Past the limit, the second snapshot goes.
  void take_snapshot(size_t length);
  // Likewise before a draft token, but outside the limit, and only until drop_drafts().
  void keep_before_draft(size_t length);
  void drop_drafts();
  // Goes back to latest_snapshot(length).
  void restore(size_t length) { restore(*this, length); }
  // The same after share(), to a snapshot of the source's.
  void restore(const RecurrentState& source, size_t length);
  // Shares all that another holds, but for its drafts.
  void share(const RecurrentState& source);
  StateUpdate advance();

 private:
  void set_current(Page state);

  PagePool& pool_;
  size_t limit_;
  Page current_ = no_page;
  std::vector<Snapshot> snapshots_;  // by ascending length
  std::vector<Snapshot> drafts_;     // likewise
};

}  // namespace hotrow
