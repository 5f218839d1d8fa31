#include "cpu/indexer.h"

#include <algorithm>
#include <array>
#include <bit>

#include "cpu/rope.h"

namespace hotrow::cpu {
namespace {

constexpr size_t ranked_tokens = 16;  // at a time. They reuse a run of keys while it is in the cache
constexpr size_t scored_pages = 32;   // in a task

size_t most_index_blocks(const CacheLayout& layout) {
  size_t most = 0;
  for (const CacheLayout::Layer& layer : layout.layers) {
    if (layer.indexer.heads > 0) most = std::max(most, layout.table_size() * layer.page_blocks());
  }
  return most;
}

size_t selected_blocks(const LayerSpec& layer) {
  const IndexerSpec& indexer = layer.attention().indexer;
  return indexer.heads > 0 ? indexer.budget / indexer.block + 1 : 0;
}

}  // namespace

Indexer::Indexer(Team& team, const Model& model, const KvCache& cache, size_t max_batch)
    : team_(team),
      model_(model),
      cache_(cache),
      most_blocks_(most_index_blocks(cache.layout())),
      most_selected_(model.config.max_over_layers(selected_blocks)),
      block_angles_(team.threads(), model.config.angle_count()),
      ranks_(ranked_tokens * most_blocks_),
      selected_(max_batch * most_selected_) {
  for (size_t layer = 0; layer < model.config.layers; ++layer) {
    const CacheLayout::Layer& shape = cache.layout().layers[layer];
    const size_t bytes = cache.layout().pages(layer) * shape.index_key_bytes();
    keys_.push_back({Buffer<std::byte>(page_tokens * bytes), Buffer<std::byte>(shape.page_blocks() * bytes)});
  }
}

std::byte* Indexer::key_of_position(Page page, size_t position) const {
  return &keys_[layer_].of_positions[(size_t{page} * page_tokens + position % page_tokens) * shape_->index_key_bytes()];
}

std::byte* Indexer::key_of_block(Page page, size_t block) const {
  const size_t blocks = shape_->page_blocks();
  return &keys_[layer_].of_blocks[(page * blocks + block % blocks) * shape_->index_key_bytes()];
}

void Indexer::copy_pages() const {
  const size_t bytes = shape_->index_key_bytes();
  for (const PageCopy& copy : cache_.copies()) {
    if (copy.group != shape_->group) continue;
    std::copy_n(key_of_position(copy.from, 0), page_tokens * bytes, key_of_position(copy.to, 0));
    std::copy_n(key_of_block(copy.from, 0), shape_->page_blocks() * bytes, key_of_block(copy.to, 0));
  }
}

void Indexer::prepare(Vector norm, const float* angles, float* head) const {
  const ModelConfig& config = model_.config;
  const std::vector<float>& weight = model_.layers[layer_].vectors[norm];
  team_.kernels().normalize(head, {weight.data(), nullptr, weight.size(), config.norm_epsilon}, head);
  apply_rope(team_.kernels(), config, config.specs[layer_].attention(), angles, head);
}

void Indexer::finish_block(Place last, size_t thread) const {
  const IndexerSpec& spec = shape_->indexer;
  const size_t first = last.position + 1 - spec.block;
  const Page page = pages_of(last)[first / page_tokens];
  std::array<float, max_head_size> mean{}, key;
  for (size_t position = first; position <= last.position; ++position) {
    to_floats(shape_->index_type(), key_of_position(page, position), spec.size, key.data());
    team_.kernels().add_scaled(mean.data(), key.data(), 1 / static_cast<float>(spec.block), spec.size);
  }
  model_.config.rope_angles(first, cache_.sequence(last.sequence).has_long_rope(), block_angles_[thread]);
  prepare(Vector::index_key_norm, block_angles_[thread], mean.data());
  from_floats(shape_->index_type(), {mean.data(), spec.size}, key_of_block(page, first / spec.block));
}

void Indexer::score(Place place, const float* queries, size_t first_page, size_t end_page, uint64_t* ranks) const {
  const IndexerSpec& spec = shape_->indexer;
  const std::span<const Page> table = pages_of(place);
  const size_t per_page = shape_->page_blocks(), end = std::min(end_page * per_page, spec.whole_blocks(place.position));
  std::array<std::array<float, page_tokens>, IndexerSpec::max_heads> products;
  std::array<MatrixUse, IndexerSpec::max_heads> uses;
  for (size_t head = 0; head < spec.heads; ++head) uses[head] = {queries + head * spec.size, products[head].data()};
  for (size_t first = first_page * per_page; first < end; first += per_page) {
    const DenseMatrix keys{key_of_block(table[first / per_page], 0), shape_->index_type(),
                           std::min(per_page, end - first), spec.size};
    team_.kernels().multiply_dense(keys, uses.data(), spec.heads, 0);
    for (size_t i = 0; i < keys.outputs; ++i) {
      float sum = 0;
      for (size_t head = 0; head < spec.heads; ++head) sum += std::max(0.F, products[head][i]);
      // Floats from zero up sort as their bits do. Of two that tie, the earlier block wins.
      ranks[first + i] = uint64_t{std::bit_cast<uint32_t>(sum)} << 32 | ~static_cast<uint32_t>(first + i);
    }
  }
}

void Indexer::keep_best(Place place, uint64_t* ranks, uint32_t* blocks) const {
  const IndexerSpec& spec = shape_->indexer;
  const size_t whole = spec.whole_blocks(place.position), kept = spec.budget / spec.block;
  std::nth_element(ranks, ranks + kept, ranks + whole, std::greater<>());
  for (size_t i = 0; i < kept; ++i) blocks[i] = ~static_cast<uint32_t>(ranks[i]);
  std::sort(blocks, blocks + kept);
  blocks[kept] = static_cast<uint32_t>(whole);
}

void Indexer::select(size_t layer, const Batch& batch, RowsView angles, RowsView qkv) {
  const AttentionSpec& attention = model_.config.specs[layer].attention();
  const IndexerSpec& spec = attention.indexer;
  const RowsView queries = qkv.from_column(attention.first_index_query());
  const size_t tokens = batch.tokens.size();
  layer_ = layer;
  shape_ = &cache_.layout().layers[layer];

  copy_pages();
  team_.run(tokens, [&](size_t token, size_t /*thread*/) {
    const Place place = batch.place(token);
    from_floats(shape_->index_type(), {qkv[token] + attention.first_index_key(), spec.size},
                key_of_position(pages_of(place)[place.position / page_tokens], place.position));
  });
  team_.run(tokens, [&](size_t token, size_t thread) {
    const Place place = batch.place(token);
    if ((place.position + 1) % spec.block == 0) finish_block(place, thread);
    for (size_t head = 0; head < spec.heads && spec.selects(place.position); ++head) {
      prepare(Vector::index_query_norm, angles[token], queries[token] + head * spec.size);
    }
  });

  for (size_t first = 0; first < tokens; first += ranked_tokens) {
    const size_t count = std::min(ranked_tokens, tokens - first);
    size_t pages = 0;
    for (size_t token = first; token < first + count; ++token) {
      const size_t position = batch.place(token).position;
      if (spec.selects(position)) pages = std::max(pages, position / page_tokens + 1);
    }
    if (pages == 0) continue;
    team_.run(divide_up(pages, scored_pages), [&](size_t task, size_t /*thread*/) {
      for (size_t i = 0; i < count; ++i) {
        const Place place = batch.place(first + i);
        if (!spec.selects(place.position)) continue;
        score(place, queries[first + i], task * scored_pages, (task + 1) * scored_pages, &ranks_[i * most_blocks_]);
      }
    });
    team_.run(count, [&](size_t i, size_t /*thread*/) {
      const Place place = batch.place(first + i);
      if (!spec.selects(place.position)) return;
      keep_best(place, &ranks_[i * most_blocks_], &selected_[(first + i) * most_selected_]);
    });
  }
}

}  // namespace hotrow::cpu
