#include "cpu/attention.h"

#include <algorithm>
#include <array>

#include "runtime/base/units.h"

namespace hotrow::cpu {
namespace {

constexpr size_t task_tokens = 32;

size_t value_stride(const ModelConfig& config) { return round_up(config.head_size, 16); }

}  // namespace

CachedAttention::CachedAttention(Team& team, const ModelConfig& config, size_t context, size_t max_batch)
    : team_(team),
      config_(config),
      positions_(round_up(context, key_block)),
      angles_(max_batch, config.head_size),
      scores_(team.threads(), max_queries * positions_) {
  for (size_t layer = 0; layer < config.layers; ++layer) {
    caches_.emplace_back(layer_cache_bytes(config, context) / sizeof(Half));
  }
}

uint64_t CachedAttention::layer_cache_bytes(const ModelConfig& config, size_t context) {
  return config.kv_heads * round_up(context, key_block) * (config.head_size + value_stride(config)) * sizeof(Half);
}

void CachedAttention::start_batch(size_t position, size_t tokens) {
  position_ = position;
  tokens_ = tokens;
  for (size_t token = 0; token < tokens; ++token) config_.rope_angles(position + token, angles_[token]);
}

CachedAttention::Head CachedAttention::head_of(size_t layer, size_t kv_head) const {
  Half* keys = caches_[layer].data() + kv_head * positions_ * (config_.head_size + value_stride(config_));
  return {keys, keys + positions_ * config_.head_size};
}

void CachedAttention::append(Head head, size_t kv_head, RowsView qkv) const {
  const Kernels& kernels = team_.kernels();
  const size_t size = config_.head_size;
  std::array<Half, max_head_size> halves;
  for (size_t token = 0; token < tokens_; ++token) {
    const size_t position = position_ + token;
    float* key = qkv[token] + (config_.heads + kv_head) * size;
    kernels.rope(key, angles_[token], angles_[token] + size / 2, size / 2);
    kernels.to_halves(key, size, halves.data());
    Half* column = head.keys + position / key_block * key_block * size + position % key_block;
    for (size_t d = 0; d < size; ++d) column[d * key_block] = halves[d];
    kernels.to_halves(key + config_.kv_heads * size, size, head.values + position * value_stride(config_));
  }
}

void CachedAttention::attend_tokens(Head head, size_t kv_head, size_t first_token, RowsView qkv, RowsView out,
                                    size_t thread) {
  const size_t size = config_.head_size, sharing = config_.heads / config_.kv_heads;
  const size_t queries = std::min(task_tokens, tokens_ - first_token) * sharing;
  Attention task{.keys = head.keys,
                 .values = head.values,
                 .head_size = size,
                 .value_stride = value_stride(config_),
                 .scale = config_.attention_scale,
                 .scores = scores_[thread]};
  for (size_t q = 0; q < queries; ++q) {
    const size_t token = first_token + q / sharing, offset = (kv_head * sharing + q % sharing) * size;
    team_.kernels().rope(qkv[token] + offset, angles_[token], angles_[token] + size / 2, size / 2);
    task.queries[task.count] = qkv[token] + offset;
    task.outputs[task.count] = out[token] + offset;
    task.lengths[task.count++] = position_ + token + 1;
    if (task.count < max_queries && q + 1 < queries) continue;
    team_.kernels().attend(task);
    task.count = 0;
  }
}

uint64_t CachedAttention::attend(size_t layer, RowsView qkv, RowsView out) {
  const size_t runs = divide_up(tokens_, task_tokens);
  // With one task for each head, that task can do the appending too, which saves a hand-over.
  if (runs > 1)
    team_.run(config_.kv_heads, [&](size_t kv_head, size_t) { append(head_of(layer, kv_head), kv_head, qkv); });
  team_.run(config_.kv_heads * runs, [&](size_t task, size_t thread) {
    const size_t kv_head = task / runs;
    const Head head = head_of(layer, kv_head);
    if (runs == 1) append(head, kv_head, qkv);
    attend_tokens(head, kv_head, (runs - 1 - task % runs) * task_tokens, qkv, out, thread);  // the longest first
  });
  return config_.kv_bytes_seen(position_, tokens_);
}

}  // namespace hotrow::cpu
