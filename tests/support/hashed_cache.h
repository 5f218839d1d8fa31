#pragma once

#include <doctest/doctest.h>

#include "runtime/decoder/kv_cache.h"

namespace hotrow::test {

// In place of a window, for a recurrent layer.
constexpr size_t recurrent_layer = SIZE_MAX;

// For a model with no weights, and a layer for each of the windows.
inline CacheLayout bare_layout(const Capacity& capacity, const std::vector<size_t>& windows = {0},
                               size_t short_rope_limit = SIZE_MAX) {
  Model model;

  for (const size_t window : windows) {
    MixerSpec mixer = AttentionSpec{.head_size = 16, .window = window};
    if (window == recurrent_layer) mixer = DeltaNetSpec{.value_heads = 1024, .key_size = 128, .value_size = 128};
    model.config.specs.push_back({.mixer = mixer});
  }
  model.config.ropes.push_back({.short_context = short_rope_limit});
  return {model, capacity};
}

// Stands in for a device's pages. Each position holds a hash of its sequence so far, so a page that is stale, missing,
// or written by another sequence shows. So does each recurrent state.
class HashedCache {
 public:
  explicit HashedCache(CacheLayout layout) : cache(std::move(layout)), states_(cache.layout().states()) {
    for (const CacheLayout::Group& group : cache.layout().groups) cells_.emplace_back(group.pages * page_tokens);
  }

  // Returns each token's hash, of which `salt` is a part.
  std::vector<uint64_t> run(const Batch& batch, uint64_t salt = 0) {
    cache.begin(batch);
    for (const PageCopy& copy : cache.copies()) {
      std::vector<Cell>& cells = cells_[copy.group];
      std::copy_n(&cells[copy.from * page_tokens], page_tokens, &cells[copy.to * page_tokens]);
    }
    std::vector<uint64_t> hashes;
    for (size_t i = 0; i < batch.tokens.size(); ++i) {
      const Place place = batch.place(i);
      const uint64_t before = place.position > 0 ? cell(0, place.sequence, place.position - 1).hash : 0;
      const uint64_t rope = cache.sequence(place.sequence).has_long_rope() ? 1 << 20 : 0;
      hashes.push_back((before + 4 * batch.tokens[i] + salt + rope) * 0x9E3779B97F4A7C15);
      if (cache.layout().is_recurrent()) {
        const StateUpdate update = cache.state_updates()[i];
        REQUIRE((update.from == no_page ? 0 : states_.at(update.from)) == before);
        states_.at(update.to) = hashes.back();
      }
      for (size_t group = 0; group < cells_.size(); ++group) {
        cell(group, place.sequence, place.position) = {before, hashes.back()};
        const bool starts_run = i == 0 || batch.place(i - 1).sequence != place.sequence;
        if (starts_run) REQUIRE(window_is_whole(group, place));
      }
    }
    return hashes;
  }

  KvCache cache;

 private:
  struct Cell {
    uint64_t before;
    uint64_t hash;
  };

  Cell& cell(size_t group, size_t sequence, size_t position) {
    const Page page = cache.sequence(sequence).pages(group)[position / page_tokens];
    return cells_[group].at(size_t{page} * page_tokens + position % page_tokens);
  }

  bool window_is_whole(size_t group, Place place) {
    const size_t first = window_start(cache.layout().groups[group].window, place.position);
    for (size_t position = first; position < place.position; ++position) {
      if (cell(group, place.sequence, position).hash != cell(group, place.sequence, position + 1).before) return false;
    }
    return true;
  }

  std::vector<std::vector<Cell>> cells_;  // [groups] of [pages, page_tokens]
  std::vector<uint64_t> states_;
};

}  // namespace hotrow::test
