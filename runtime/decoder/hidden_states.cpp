#include "runtime/decoder/hidden_states.h"

#include <algorithm>
#include <utility>

namespace hotrow {
namespace {

size_t group_without_window(const CacheLayout& layout) {
  return std::ranges::find(layout.groups, 0, &CacheLayout::Group::window) - layout.groups.begin();
}

}  // namespace

HiddenStates::HiddenStates(const CacheLayout& layout, size_t width)
    : group_(group_without_window(layout)),
      width_(width),
      pages_(layout.groups.at(group_).pages),
      values_(bytes(layout, width) / sizeof(BFloat)),
      first_pages_(layout.capacity.sequences) {}

uint64_t HiddenStates::bytes(const CacheLayout& layout, size_t width) {
  return layout.groups.at(group_without_window(layout)).pages * page_tokens * width * sizeof(BFloat);
}

// Recovery from a GPU's fault numbers the pages anew, in a larger pool. A stale row then only costs a draft.
BFloat* HiddenStates::row_of(Page page, size_t position) const {
  return &values_[(page % pages_ * page_tokens + position % page_tokens) * width_];
}

void HiddenStates::before(const KvCache& cache, const Batch& batch) {
  for (size_t token = batch.tokens.size(); token-- > 0;) {  // backwards, so that a sequence's first token counts
    const auto [sequence, position] = batch.place(token);
    first_pages_[sequence] =
        position % page_tokens == 0 ? no_page : cache.sequence(sequence).pages(group_)[position / page_tokens];
  }
}

void HiddenStates::after(const KvCache& cache, const Batch& batch) {
  const auto page_at = [&](Place place) {
    return cache.sequence(place.sequence).pages(group_)[place.position / page_tokens];
  };
  for (size_t token = 0; token < batch.tokens.size(); ++token) {  // a shared page is copied before it is written
    const Place place = batch.place(token);
    const Page earlier = std::exchange(first_pages_[place.sequence], no_page);
    if (earlier != no_page && row_of(earlier, 0) != row_of(page_at(place), 0))
      std::copy_n(row_of(earlier, 0), place.position % page_tokens * width_, row_of(page_at(place), 0));
  }
  for (size_t token = 0; token < batch.tokens.size(); ++token) {
    const Place place = batch.place(token);
    std::ranges::transform(batch.hidden.subspan(token * width_, width_), row_of(page_at(place), place.position),
                           to_bfloat);
  }
}

void HiddenStates::read(const SequenceState& state, size_t first, std::span<float> rows) const {
  for (size_t position = first; !rows.empty(); ++position) {
    const BFloat* row = row_of(state.pages(group_)[position / page_tokens], position);
    std::transform(row, row + width_, rows.begin(), [](BFloat value) { return to_float(value); });
    rows = rows.subspan(width_);
  }
}

}  // namespace hotrow
