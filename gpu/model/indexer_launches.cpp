// The Launcher's attention over the positions that an indexer chooses.
#include <algorithm>

#include "gpu/kernels/device.h"
#include "gpu/model/launcher.h"

namespace hotrow::gpu {

IndexerArgs Launcher::indexer_args(size_t layer) const {
  const AttentionSpec& attention = config_.specs[layer].attention();
  const IndexerSpec& spec = attention.indexer;
  const CacheMemory& cache = weights_.cache();
  const MixerScratch scratch = scratch_of(layer);
  const auto norm = [&](Vector weight) {
    return Norm{.weight = weights_.layer(layer).vectors[weight], .epsilon = config_.norm_epsilon};
  };
  return {.inputs = work_.qkv + attention.first_index_query(),
          .stride = output_stride(config_.specs[layer].mixer_input()),
          .heads = narrow(spec.heads),
          .size = narrow(spec.size),
          .block = narrow(spec.block),
          .kept_blocks = narrow(spec.budget / spec.block),
          .query_norm = norm(Vector::index_query_norm),
          .key_norm = norm(Vector::index_key_norm),
          .angles = work_.angles + attention.first_angle,
          .block_angles = mailbox_.block_angles + attention.first_angle,
          .angle_stride = narrow(config_.angle_count()),
          .pairs = narrow(attention.rope_pairs),
          .adjacent = static_cast<uint32_t>(config_.rope_adjacent),
          .places = work_.places,
          .page_tables = cache.tables(layer),
          .table_size = narrow(cache.layout().table_size()),
          .cache = cache.index_pages(layer),
          .queries = scratch.index_queries,
          .scores = cache.index_scores(),
          .lists_all = static_cast<uint32_t>(!is_prompt()),
          .lists = scratch.lists};
}

void Launcher::list_positions(IndexerArgs args) {
  constexpr size_t scoring_waves = 8, scores_per_thread = 8;
  const size_t blocks = std::min(positions_.highest + 1, size_t{args.table_size} * page_tokens) / args.block;
  const size_t threads = std::clamp<size_t>(round_up(blocks / scores_per_thread, warp_lanes), radix_bins, widest_block);
  for (; args.first_token < tokens_; args.first_token += index_round_tokens) {
    const size_t tokens = std::min(index_round_tokens, tokens_ - args.first_token);
    const size_t shares =
        std::min(divide_up(blocks, score_threads), divide_up(scoring_waves * multiprocessors_, tokens));
    stream_.launch(kernels_.score_blocks, {{shares, tokens}, score_threads, 0, true}, args);
    stream_.launch(kernels_.list_positions, {tokens, threads, 0, true}, args);
  }
}

// In a prompt, the tokens that see every position share their loads in the usual kernels. Which kernel takes a token
// follows from its position alone, so that it comes out the same in any batch.
void Launcher::attend_with_indexer(size_t layer, AttentionArgs args) {
  const IndexerSpec& spec = config_.specs[layer].attention().indexer;
  const IndexerArgs indexer = indexer_args(layer);
  const bool selects = spec.selects(std::min(positions_.highest, weights_.cache().layout().capacity.context - 1));
  const size_t heads = selects ? index_head_groups(indexer.heads) * index_heads_at_once : 0;
  const size_t vector_bytes = spec.size * sizeof(float);
  stream_.launch(kernels_.append_index_keys, {{tokens_, 1 + heads}, warp_lanes, vector_bytes, true}, indexer);
  stream_.launch(kernels_.pool_index_keys, {tokens_, warp_lanes, vector_bytes, true}, indexer);
  if (!selects) return attend_over_cache(args);

  list_positions(indexer);
  args.lists = indexer.lists;
  args.listed_block = indexer.block;
  args.most_positions = narrow(spec.budget + spec.block);
  if (is_prompt() && !spec.selects(positions_.lowest)) {
    attend_over_cache(args);
  } else {
    append_to_cache(args);
  }
  const size_t tiles = tokens_ * divide_up(args.heads / args.kv_heads, wide_tile_rows);
  const Extent grid(tiles, args.kv_heads, attention_splits(tiles * args.kv_heads));
  stream_.launch(kernels_.attend_listed, {grid, block_threads, 0, true}, args);
}

}  // namespace hotrow::gpu
