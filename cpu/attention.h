#pragma once

#include <vector>

#include "cpu/team.h"
#include "runtime/base/buffer.h"
#include "runtime/model/config.h"

namespace hotrow::cpu {

// RoPE, the 16-bit KV cache and causal attention.
class CachedAttention {
 public:
  CachedAttention(Team& team, const ModelConfig& config, size_t context, size_t max_batch);

  static uint64_t layer_cache_bytes(const ModelConfig& config, size_t context);

  // The batch that the following calls are about.
  void start_batch(size_t position, size_t tokens);

  // Appends the keys and values in `qkv` to the layer's cache, and attends with its queries. Rotates `qkv` in place.
  // Returns the bytes of cache that the tokens see.
  uint64_t attend(size_t layer, RowsView qkv, RowsView out);

 private:
  struct Head {
    Half* keys;
    Half* values;
  };

  Head head_of(size_t layer, size_t kv_head) const;
  void append(Head head, size_t kv_head, RowsView qkv) const;
  void attend_tokens(Head head, size_t kv_head, size_t first_token, RowsView qkv, RowsView out, size_t thread);

  Team& team_;
  const ModelConfig& config_;
  size_t positions_;                  // the context, in whole key blocks
  std::vector<Buffer<Half>> caches_;  // [layers] of [kv_heads, keys then values]
  Rows angles_;                       // [tokens, cosines then sines]
  Rows scores_;                       // [threads, max_queries * positions]
  size_t position_ = 0;
  size_t tokens_ = 0;
};

}  // namespace hotrow::cpu
