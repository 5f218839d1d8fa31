#include "runtime/decoder/sequence_state.h"

#include <algorithm>
#include <utility>

#include "runtime/base/units.h"

namespace hotrow {
namespace {

constexpr size_t most_checkpoints = 16;

// The first page that the token at `position` reads.
size_t first_page_read(size_t window, size_t position) { return window_start(window, position) / page_tokens; }

size_t first_page_kept(size_t window, size_t length) { return first_page_read(window + rewind_tokens, length); }

}  // namespace

SequenceState::SequenceState(const CacheLayout& layout, std::span<PagePool> pools, PagePool& states)
    : layout_(layout),
      pools_(pools),
      tables_(pools.size()),
      window_starts_(pools.size()),
      recurrent_(states, layout.snapshots, layout.capacity.draft_states) {
  tokens_.reserve(layout.capacity.context);
  for (std::vector<Page>& table : tables_) table.reserve(layout.table_size());
  checkpoints_.reserve(2 * most_checkpoints);
}

size_t SequenceState::reachable(size_t length) const {
  length = std::min(length, size());
  for (size_t before = SIZE_MAX; length != before;) {
    before = length;
    if (layout_.is_recurrent() && length < size()) length = recurrent_.latest_snapshot(length).length;
    for (size_t group = 0; group < tables_.size(); ++group) {
      const size_t window = layout_.groups[group].window;
      if (window == 0) continue;
      for (size_t page = divide_up(length, page_tokens); page-- > first_page_read(window, length);) {
        if (tables_[group][page] == no_page) length = page * page_tokens;
      }
    }
  }
  return length;
}

size_t SequenceState::reusable(std::span<const Token> prefix) const {
  return reachable(std::ranges::mismatch(tokens_, prefix).in1 - tokens_.begin());
}

void SequenceState::cut(size_t length) {
  tokens_.resize(length);
  recurrent_.restore(length);
  if (length < draft_start_) draft_start_ = SIZE_MAX;
  for (size_t group = 0; group < tables_.size(); ++group) {
    std::vector<Page>& table = tables_[group];
    for (; table.size() > divide_up(length, page_tokens); table.pop_back()) pools_[group].release(table.back());
    window_starts_[group] = SIZE_MAX;
  }
}

size_t SequenceState::truncate(size_t length) {
  if (length >= size()) return size();
  length = reachable(length);
  cut(length);
  std::erase_if(checkpoints_, [&](size_t checkpoint) { return checkpoint > length; });
  return length;
}

size_t SequenceState::end_draft(size_t length) {
  length = truncate(length);
  recurrent_.drop_drafts();
  draft_start_ = SIZE_MAX;
  return length;
}

void SequenceState::release() {
  cut(0);
  checkpoints_.clear();
  long_rope_ = false;
}

size_t SequenceState::fork(const SequenceState& source, size_t length) {
  if (&source == this) return truncate(length);
  length = source.reachable(length);
  cut(0);
  tokens_.assign(source.tokens_.begin(), source.tokens_.begin() + length);
  long_rope_ = source.long_rope_;
  recurrent_.share(source.recurrent_);
  if (length < source.size()) recurrent_.restore(source.recurrent_, length);
  for (size_t group = 0; group < tables_.size(); ++group) {
    for (const Page page : source.pages(group).first(divide_up(length, page_tokens))) {
      pools_[group].share(page);
      tables_[group].push_back(page);
    }
  }
  std::erase_if(checkpoints_, [&](size_t checkpoint) { return checkpoint <= length; });
  checkpoints_.insert(checkpoints_.begin(), source.checkpoints_.begin(),
                      std::ranges::upper_bound(source.checkpoints_, length));
  while (checkpoints_.size() > most_checkpoints) drop_checkpoint(checkpoints_.size());
  return length;
}

void SequenceState::checkpoint(size_t length) {
  const auto place = std::ranges::lower_bound(checkpoints_, length);
  if (place != checkpoints_.end() && *place == length) return;
  checkpoints_.insert(place, length);
  if (checkpoints_.size() > most_checkpoints) drop_checkpoint(checkpoints_.size());
}

void SequenceState::checkpoint_messages(std::span<const Token> prompt, std::span<const Token> message_ends,
                                        size_t rerun) {
  for (size_t position = size(); position < prompt.size(); ++position) {
    if (std::ranges::count(message_ends, prompt[position]) > 0) checkpoint(position + 1);
  }
  // A window's checkpoint covers the tokens just before it too.
  if (layout_.is_recurrent() && prompt.size() > rerun) checkpoint(prompt.size() - rerun);
  checkpoint(prompt.size());
}

// One of the first `among`. The very first is often a system message, which other conversations start with too.
void SequenceState::drop_checkpoint(size_t among) { checkpoints_.erase(checkpoints_.begin() + (among > 2 ? 1 : 0)); }

size_t SequenceState::seamless_length() const {
  return long_rope_ ? layout_.capacity.context : std::min(layout_.capacity.context, layout_.short_rope_limit);
}

void SequenceState::expect(size_t length) {
  if (suits(length)) return;
  cut(0);
  long_rope_ = !long_rope_;
}

void SequenceState::append(Token token, std::vector<PageCopy>& copies, std::vector<StateUpdate>& updates) {
  if (layout_.is_recurrent()) {
    if (std::ranges::binary_search(checkpoints_, size())) recurrent_.take_snapshot(size());
    if (size() >= draft_start_) recurrent_.keep_before_draft(size());
    updates.push_back(recurrent_.advance());
  }
  for (size_t group = 0; group < tables_.size(); ++group) {
    std::vector<Page>& table = tables_[group];
    PagePool& pool = pools_[group];
    if (size() % page_tokens == 0) {
      table.push_back(pool.take());
    } else if (const Page shared = table.back(); pool.owners(shared) > 1) {
      table.back() = pool.take();
      pool.release(shared);
      copies.push_back({.group = group, .from = shared, .to = table.back()});
    }
  }
  tokens_.push_back(token);
}

// Returns how many pages it keeps for checkpoints alone.
size_t SequenceState::drop_unneeded_pages(size_t group) {
  const size_t window = layout_.groups[group].window;
  size_t kept = 0;
  for (size_t page = 0; page < first_page_kept(window, size()); ++page) {
    Page& held = tables_[group][page];
    if (held == no_page) continue;
    // Of the checkpoints after this page, the first has the earliest window.
    const auto next = std::ranges::upper_bound(checkpoints_, page * page_tokens);
    if (next != checkpoints_.end() && first_page_kept(window, *next) <= page) {
      ++kept;
    } else {
      pools_[group].release(std::exchange(held, no_page));
    }
  }
  return kept;
}

void SequenceState::drop_old_pages() {
  for (size_t group = 0; group < tables_.size(); ++group) {
    const CacheLayout::Group& limits = layout_.groups[group];
    if (limits.window == 0) continue;
    const size_t start = first_page_kept(limits.window, size());
    if (std::exchange(window_starts_[group], start) == start) continue;
    while (drop_unneeded_pages(group) > limits.checkpoint_pages) {
      // Those that it has not reached hold no pages yet.
      drop_checkpoint(std::ranges::upper_bound(checkpoints_, size()) - checkpoints_.begin());
    }
  }
}

}  // namespace hotrow
