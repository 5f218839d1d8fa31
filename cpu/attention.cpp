#include "cpu/attention.h"

#include <algorithm>
#include <array>

#include "runtime/base/units.h"

namespace hotrow::cpu {
namespace {

constexpr size_t task_tokens = 32;

size_t value_stride(const ModelConfig& config) { return round_up(config.head_size, 16); }

void store(const Kernels& kernels, const float* values, size_t count, Half* out) {
  kernels.to_halves(values, count, out);
}
void store(const Kernels& /*kernels*/, const float* values, size_t count, float* out) {
  std::copy_n(values, count, out);
}

void run(const Kernels& kernels, const Attention<Half>& task) { kernels.attend(task); }
void run(const Kernels& kernels, const Attention<float>& task) { kernels.attend_exact(task); }

}  // namespace

CachedAttention::CachedAttention(Team& team, const Model& model, size_t context, size_t max_batch)
    : team_(team),
      config_(model.config),
      exact_(!model.packing),
      positions_(round_up(context, key_block)),
      angles_(max_batch, config_.head_size),
      scores_(team.threads(), max_queries * positions_) {
  for (size_t layer = 0; layer < config_.layers; ++layer) caches_.emplace_back(layer_cache_bytes(model, context));
}

uint64_t CachedAttention::layer_cache_bytes(const Model& model, size_t context) {
  const ModelConfig& config = model.config;
  const size_t element = model.packing ? sizeof(Half) : sizeof(float);
  return config.kv_heads * round_up(context, key_block) * (config.head_size + value_stride(config)) * element;
}

void CachedAttention::start_batch(size_t position, size_t tokens) {
  position_ = position;
  tokens_ = tokens;
  for (size_t token = 0; token < tokens; ++token) config_.rope_angles(position + token, angles_[token]);
}

template <class Element>
void CachedAttention::append(Head<Element> head, size_t kv_head, RowsView qkv) const {
  const Kernels& kernels = team_.kernels();
  const size_t size = config_.head_size;
  std::array<Element, max_head_size> stored;
  for (size_t token = 0; token < tokens_; ++token) {
    const size_t position = position_ + token;
    float* key = qkv[token] + (config_.heads + kv_head) * size;
    kernels.rope(key, angles_[token], angles_[token] + size / 2, size / 2);
    store(kernels, key, size, stored.data());
    Element* column = head.keys + position / key_block * key_block * size + position % key_block;
    for (size_t d = 0; d < size; ++d) column[d * key_block] = stored[d];
    store(kernels, key + config_.kv_heads * size, size, head.values + position * value_stride(config_));
  }
}

template <class Element>
void CachedAttention::attend_tokens(Head<Element> head, size_t kv_head, size_t first_token, RowsView qkv, RowsView out,
                                    size_t thread) {
  const size_t size = config_.head_size, sharing = config_.heads / config_.kv_heads;
  const size_t queries = std::min(task_tokens, tokens_ - first_token) * sharing;
  Attention<Element> task{.keys = head.keys,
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
    run(team_.kernels(), task);
    task.count = 0;
  }
}

template <class Element>
void CachedAttention::attend_as(size_t layer, RowsView qkv, RowsView out) {
  const auto head_of = [&](size_t kv_head) {
    Element* keys = reinterpret_cast<Element*>(caches_[layer].data()) +
                    kv_head * positions_ * (config_.head_size + value_stride(config_));
    return Head<Element>{keys, keys + positions_ * config_.head_size};
  };
  const size_t runs = divide_up(tokens_, task_tokens);
  // With one task for each head, that task can do the appending too, which saves a hand-over.
  if (runs > 1) {
    team_.run(config_.kv_heads, [&](size_t kv_head, size_t /*thread*/) { append(head_of(kv_head), kv_head, qkv); });
  }
  team_.run(config_.kv_heads * runs, [&](size_t task, size_t thread) {
    const size_t kv_head = task / runs, first_token = (runs - 1 - task % runs) * task_tokens;  // the longest first
    if (runs == 1) append(head_of(kv_head), kv_head, qkv);
    attend_tokens(head_of(kv_head), kv_head, first_token, qkv, out, thread);
  });
}

uint64_t CachedAttention::attend(size_t layer, RowsView qkv, RowsView out) {
  exact_ ? attend_as<float>(layer, qkv, out) : attend_as<Half>(layer, qkv, out);
  return (exact_ ? 2 : 1) * config_.kv_bytes_seen(position_, tokens_);
}

}  // namespace hotrow::cpu
