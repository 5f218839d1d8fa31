#include "runtime/decoder/cache_layout.h"

#include <algorithm>
#include <array>

#include "runtime/base/units.h"

namespace hotrow {
namespace {

VectorFormat vector_format(CacheType type, bool transposed, size_t head_size) {
  VectorFormat format{.type = type, .transposed = transposed};
  format.size = static_cast<uint32_t>(round_up(head_size, format.quantized() ? cache_group : 16));
  return format;
}

size_t pages_of_window(size_t window) { return divide_up(window + rewind_tokens, page_tokens) + 1; }

}  // namespace

std::string_view name_of(CacheType type) {
  constexpr std::array<std::string_view, 4> names = {"f32", "f16", "q8_0", "q4_0"};
  return names.at(static_cast<size_t>(type));
}

CacheLayout::CacheLayout(const Model& model, Capacity its_capacity, size_t max_batch) : capacity(its_capacity) {
  const ModelConfig& config = model.config;
  const CacheType usual = model.exact ? CacheType::f32 : CacheType::f16;
  const CacheType keys = capacity.types.keys.value_or(usual), values = capacity.types.values.value_or(usual);
  capacity.types = {keys, values};
  capacity.pool_tokens = std::clamp(capacity.pool_tokens, capacity.context, capacity.sequences * capacity.context);
  for (const Rope& rope : config.ropes) short_rope_limit = std::min(short_rope_limit, rope.short_context);

  uint64_t window_bytes = 0;  // of one sequence, in all the windowed layers
  uint64_t state_bytes = 0;   // likewise, in the recurrent ones
  for (const LayerSpec& layer : config.specs) {
    const AttentionSpec& attention = layer.attention();
    const size_t window = attention.window < capacity.context ? attention.window : 0;
    const auto group = std::ranges::find(groups, window, &Group::window) - groups.begin();
    if (group == std::ssize(groups)) groups.push_back({.window = window});
    layers.push_back(
        {.group = static_cast<size_t>(group),
         .window = window,
         .kv_heads = layer.attends() ? attention.kv_heads : 0,
         .head = {.keys = vector_format(keys, true, attention.head_size),
                  .values = vector_format(values, false, attention.value_size())},
         .indexer = attention.indexer,
         .state_bytes = (layer.state_floats() + layer.ngram_convolution().history_floats()) * sizeof(float),
         .owns_pages = !attention.cache_source});
    state_bytes += layers.back().state_bytes;
    if (window > 0 && layers.back().owns_pages) window_bytes += pages_of_window(window) * layers.back().page_bytes();
  }
  if (state_bytes > 0)
    snapshots = std::clamp<size_t>(most_checkpoint_bytes / state_bytes, least_snapshots, most_snapshots);

  const size_t unshared = capacity.sequences * table_size();
  const bool whole_pool = capacity.pool_tokens == capacity.sequences * capacity.context;
  for (Group& group : groups) {
    if (group.window == 0) {
      group.pages = whole_pool ? unshared : divide_up(capacity.pool_tokens, page_tokens);
      continue;
    }
    const size_t affordable = most_checkpoint_bytes / std::max<uint64_t>(window_bytes, 1);  // an assistant keeps none
    const size_t checkpoints = std::clamp<size_t>(affordable, 1, most_checkpoint_windows);
    group.checkpoint_pages = checkpoints * pages_of_window(group.window);
    const size_t for_each = pages_of_window(group.window) + group.checkpoint_pages + 1;
    const size_t for_batch = divide_up(std::max(max_batch, usual_max_batch), page_tokens);
    group.pages = std::min(unshared, capacity.sequences * for_each + for_batch);
  }
}

size_t CacheLayout::table_size() const { return divide_up(capacity.context, page_tokens); }

uint64_t CacheLayout::bytes() const {
  uint64_t total = 0;
  for (size_t layer = 0; layer < layers.size(); ++layer) total += bytes(layer);
  return total;
}

}  // namespace hotrow
