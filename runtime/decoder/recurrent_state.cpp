#include "runtime/decoder/recurrent_state.h"

#include <algorithm>

namespace hotrow {

RecurrentState::RecurrentState(PagePool& pool, size_t limit, size_t most_drafts) : pool_(pool), limit_(limit) {
  snapshots_.reserve(limit);
  drafts_.reserve(most_drafts);
}

RecurrentState::Snapshot RecurrentState::latest_snapshot(size_t length) const {
  Snapshot latest{0, no_page};
  for (const auto* kept : {&snapshots_, &drafts_}) {
    for (const Snapshot& snapshot : *kept) {
      if (snapshot.length > latest.length && snapshot.length <= length) latest = snapshot;
    }
  }
  return latest;
}

void RecurrentState::keep_before_draft(size_t length) {
  if (!drafts_.empty() && drafts_.back().length == length) return;
  pool_.share(current_);
  drafts_.push_back({length, current_});
}

void RecurrentState::drop_drafts() {
  for (const Snapshot& draft : drafts_) pool_.release(draft.state);
  drafts_.clear();
}

void RecurrentState::take_snapshot(size_t length) {
  if (length == (snapshots_.empty() ? 0 : snapshots_.back().length)) return;
  if (snapshots_.size() == limit_) {
    pool_.release(snapshots_[1].state);
    snapshots_.erase(snapshots_.begin() + 1);
  }
  pool_.share(current_);
  snapshots_.push_back({length, current_});
}

void RecurrentState::set_current(Page state) {
  pool_.share(state);
  pool_.release(current_);
  current_ = state;
}

void RecurrentState::restore(const RecurrentState& source, size_t length) {
  set_current(source.latest_snapshot(length).state);
  for (auto* kept : {&snapshots_, &drafts_}) {
    for (; !kept->empty() && kept->back().length > length; kept->pop_back()) pool_.release(kept->back().state);
  }
}

void RecurrentState::share(const RecurrentState& source) {
  restore(0);
  set_current(source.current_);
  snapshots_.assign(source.snapshots_.begin(), source.snapshots_.end());
  for (const Snapshot& snapshot : snapshots_) pool_.share(snapshot.state);
}

StateUpdate RecurrentState::advance() {
  const Page from = current_;
  if (from == no_page || pool_.owners(from) > 1) {
    current_ = pool_.take();
    pool_.release(from);
  }
  return {from, current_};
}

}  // namespace hotrow
