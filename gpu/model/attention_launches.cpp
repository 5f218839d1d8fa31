// The Launcher's attention, plain and latent.
#include <algorithm>

#include "gpu/kernels/device.h"
#include "gpu/model/launcher.h"

namespace hotrow::gpu {
namespace {

NormedRuns in_place(float* first, uint32_t stride, size_t floats, size_t size, const Norm& norm) {
  return {.from = first,
          .from_stride = stride,
          .to = first,
          .to_stride = stride,
          .count = static_cast<uint32_t>(floats > 0 ? floats / size : 0),
          .size = static_cast<uint32_t>(size),
          .norm = norm};
}

}  // namespace

void Launcher::normalize_runs(const NormArgs& args) {
  const size_t threads =
      std::min<size_t>(round_up(std::max(args.queries.size, args.keys.size), warp_lanes), block_threads);
  stream_.launch(kernels_.normalize_runs, {{args.queries.count + args.keys.count, tokens_}, threads, 0, true}, args);
}

// A split changes the rounding, and a prefilled token must come out the same in any batch.
size_t Launcher::attention_splits(size_t blocks) const {
  if (is_prompt()) return 1;
  return std::min<size_t>(std::max<size_t>(1, 2 * multiprocessors_ / blocks), most_partials / std::max(tokens_, 2U));
}

// All but where the heads come from and go to.
AttentionArgs Launcher::attention_args(size_t layer) const {
  const AttentionSpec& spec = config_.specs[layer].attention();
  const CacheMemory& cache = weights_.cache();
  return {.tokens = tokens_,
          .angles = work_.angles + spec.first_angle,
          .angle_stride = narrow(config_.angle_count()),
          .pairs = narrow(spec.rope_pairs),
          .adjacent = static_cast<uint32_t>(config_.rope_adjacent),
          .places = work_.places,
          .cache = cache.pages(spec.cache_source.value_or(layer)),
          .page_tables = cache.tables(layer),
          .table_size = narrow(cache.layout().table_size()),
          .format = cache.layout().layers[layer].head,
          .heads = narrow(spec.heads),
          .kv_heads = narrow(spec.kv_heads),
          .head_size = narrow(spec.head_size),
          .value_size = narrow(spec.value_size()),
          .scale = spec.scale,
          .temperature = spec.temperature,
          .window = narrow(spec.window),
          .slopes = weights_.alibi_slopes(),
          .null_logits = weights_.layer(layer).vectors[Vector::null_logits],
          .query_halves = scratch_of(layer).query_halves,
          .partials = work_.attention_partials,
          .arrivals = work_.attention_arrivals};
}

void Launcher::append_to_cache(const AttentionArgs& args) {
  stream_.launch(kernels_.append_kv, {{tokens_, args.kv_heads}, 2 * warp_lanes, 0, true}, args);
}

void Launcher::attend_over_cache(const AttentionArgs& args) {
  if (tokens_ > 1 && args.keys.first != nullptr) append_to_cache(args);
  const size_t rows = size_t{tokens_} * args.heads / args.kv_heads;
  if (is_prompt() && kernels_.attend_prompt.has_mma()) {
    stream_.launch(kernels_.prepare_queries,
                   {divide_up(rows * args.kv_heads, block_threads / warp_lanes), block_threads}, args);
    const Extent grid(divide_up(rows, prompt_rows), args.kv_heads, divide_up(args.value_size, prompt_slab));
    return stream_.launch(kernels_.attend_prompt, {grid, block_threads}, args);
  }
  const bool wide = args.head_size > narrow_head_size || args.latent_queries.first != nullptr;
  const size_t tiles = divide_up(rows, wide ? wide_tile_rows : tile_rows);
  const Extent grid(tiles, args.kv_heads, attention_splits(tiles * args.kv_heads));
  stream_.launch(wide ? kernels_.attend_wide : kernels_.attend, {grid, block_threads, 0, true}, args);
}

void Launcher::attend(size_t layer) {
  const AttentionSpec& spec = config_.specs[layer].attention();
  const uint32_t stride = output_stride(config_.specs[layer].mixer_input()), size = narrow(spec.head_size);
  float *keys = work_.qkv + spec.queries(), *given_values = spec.values_from_keys ? keys : keys + spec.keys();
  float* values = spec.values_from_keys ? scratch_of(layer).values : given_values;
  const uint32_t value_stride = spec.values_from_keys ? narrow(spec.keys()) : stride;
  if (spec.qk_norm != QkNorm::none) {
    const auto runs = [&](float* first, size_t floats, Vector weight) {
      const size_t run = spec.qk_norm == QkNorm::each_head ? spec.head_size : floats;
      return in_place(first, stride, floats, run,
                      {.weight = weights_.layer(layer).vectors[weight], .epsilon = config_.norm_epsilon});
    };
    const size_t new_keys = spec.cache_source ? 0 : spec.keys();
    const bool changes_values = spec.has_value_norm || spec.values_from_keys || spec.qkv_limit > 0;
    NormArgs args{.queries = runs(work_.qkv, spec.queries(), Vector::query_norm),
                  .keys = runs(keys, new_keys, Vector::key_norm),
                  .values = runs(given_values, changes_values ? new_keys : 0, Vector::value_norm),
                  .limit = spec.qkv_limit};
    args.values.to = values;
    args.values.to_stride = value_stride;
    normalize_runs(args);
  }
  AttentionArgs args = attention_args(layer);
  args.queries = {work_.qkv, stride, size};
  if (!spec.cache_source) args.keys = {keys, stride, size};
  args.values = {values, value_stride, size};
  if (spec.has_output_gate) args.gates = {work_.qkv + spec.first_gate(), stride, size};
  args.out = work_.attended;
  if (spec.indexer.heads > 0) return attend_with_indexer(layer, args);
  attend_over_cache(args);
}

void Launcher::attend_to_latents(size_t layer) {
  const LatentAttentionSpec& spec = config_.specs[layer].latent_attention();
  const Weights::LayerMemory& memory = weights_.layer(layer);
  const LatentMatrices& matrices = model_.layers[layer].latent;
  const MixerScratch scratch = scratch_of(layer);
  const uint32_t stride = output_stride(config_.specs[layer].mixer_input()), heads = narrow(spec.cached.heads);
  const uint32_t latent_size = narrow(spec.cached.latent_size), query_size = narrow(spec.query_size());
  const auto normed = [&](size_t first, size_t size, Vector weight) {
    return in_place(work_.qkv + first, stride, size, size,
                    {.weight = memory.vectors[weight], .epsilon = spec.norm_epsilon});
  };
  NormArgs norms{.queries = normed(0, spec.first_latent(), Vector::query_rank_norm),
                 .keys = normed(spec.first_latent(), latent_size, Vector::latent_norm)};
  if (spec.query_rank == 0) {  // the queries are given, and only move to where every head lies at the same step
    norms.queries.to = scratch.queries;
    norms.queries.to_stride = narrow(spec.queries());
  }
  normalize_runs(norms);
  if (spec.query_rank > 0)
    multiply_side(memory.query_up_view, matrices.query_up, 1, work_.qkv, stride, scratch.queries);
  multiply_side(memory.key_up_view, matrices.key_up, heads, scratch.queries, query_size, scratch.latent_queries);

  AttentionArgs args = attention_args(layer);
  args.queries = {scratch.queries + spec.key_size, heads * query_size, query_size};
  args.latent_queries = {scratch.latent_queries, heads * latent_size, latent_size};
  args.keys = {work_.qkv + spec.first_rope_key(), stride, 0};
  args.values = {work_.qkv + spec.first_latent(), stride, 0};
  args.out = scratch.latent_mixes;
  attend_over_cache(args);
  multiply_side(memory.value_up_view, matrices.value_up, heads, scratch.latent_mixes, latent_size, work_.attended);
}

}  // namespace hotrow::gpu
