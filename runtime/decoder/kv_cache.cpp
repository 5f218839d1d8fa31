#include "runtime/decoder/kv_cache.h"

#include <algorithm>

#include "runtime/base/units.h"

namespace hotrow {

KvCache::KvCache(CacheLayout layout) : layout_(std::move(layout)), state_pool_(layout_.states()) {
  const size_t sequences = layout_.capacity.sequences;
  for (const CacheLayout::Group& group : layout_.groups) {
    if (group.window == 0 && group.pages < sequences * layout_.table_size()) scarce_group_ = pools_.size();
    pools_.emplace_back(group.pages);
  }
  for (size_t index = 0; index < sequences; ++index) sequences_.emplace_back(layout_, pools_, state_pool_);
  copies_.reserve(sequences * pools_.size());
  if (layout_.is_recurrent()) state_updates_.reserve(std::max(sequences, CacheLayout::usual_max_batch));
}

size_t KvCache::free_pages() const { return scarce_group_ ? pools_[*scarce_group_].free_pages() : SIZE_MAX; }

size_t KvCache::pages_to_append(size_t sequence, size_t count) const {
  if (!scarce_group_ || count == 0) return 0;
  const SequenceState& state = sequences_[sequence];
  const std::span<const Page> pages = state.pages(*scarce_group_);
  const bool copies_last = state.size() % page_tokens != 0 && pools_[*scarce_group_].owners(pages.back()) > 1;
  return divide_up(state.size() + count, page_tokens) - pages.size() + (copies_last ? 1 : 0);
}

void KvCache::begin(const Batch& batch) {
  copies_.clear();
  state_updates_.clear();
  for (size_t token = batch.tokens.size(); token-- > 0;) {  // backwards, so that a sequence is cut to its first
    const Place place = batch.place(token);
    SequenceState& state = sequences_[place.sequence];
    if (place.position == 0 && state.size() > 0) state.release();
    state.truncate(place.position);
  }
  for (SequenceState& state : sequences_) state.drop_old_pages();
  for (size_t token = batch.tokens.size(); token-- > 0;) {
    const Place place = batch.place(token);
    if (place.position >= layout_.short_rope_limit) sequences_[place.sequence].expect(place.position + 1);
  }
  for (size_t token = 0; token < batch.tokens.size(); ++token) {
    const Place place = batch.place(token);
    SequenceState& state = sequences_[place.sequence];
    if (state.size() != place.position) throw std::logic_error("a token does not follow its sequence");
    state.append(batch.tokens[token], copies_, state_updates_);
  }
}

}  // namespace hotrow
