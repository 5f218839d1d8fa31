#include "runtime/decoder/recurrent_state.h"

#include <algorithm>

namespace hotrow {

RecurrentState::RecurrentState(PagePool& pool, size_t limit) : pool_(pool), limit_(limit) { snapshots_.reserve(limit); }

RecurrentState::Snapshot RecurrentState::latest_snapshot(size_t length) const {
  const auto later = std::ranges::upper_bound(snapshots_, length, {}, &Snapshot::length);
  return later == snapshots_.begin() ? Snapshot{0, no_page} : *std::prev(later);
}

void RecurrentState::take_snapshot(size_t length) {
  if (latest_snapshot(length).length == length) return;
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

void RecurrentState::restore(size_t length) {
  set_current(latest_snapshot(length).state);
  while (!snapshots_.empty() && snapshots_.back().length > length) {
    pool_.release(snapshots_.back().state);
    snapshots_.pop_back();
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
