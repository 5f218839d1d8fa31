#pragma once

#include <vector>

#include "cpu/team.h"
#include "runtime/base/buffer.h"
#include "runtime/model/model.h"

namespace hotrow::cpu {

// RoPE, the KV cache and causal attention. The cache is f16, but f32 for source weights: they are the reference, and
// f16 rounding is enough to tip a router's near ties.
class CachedAttention {
 public:
  CachedAttention(Team& team, const Model& model, size_t context, size_t max_batch);

  static uint64_t layer_cache_bytes(const Model& model, size_t context);

  // The batch that the following calls are about.
  void start_batch(size_t position, size_t tokens);

  // Appends the keys and values in `qkv` to the layer's cache, and attends with its queries. Rotates `qkv` in place.
  // Returns the bytes of cache that the tokens see.
  uint64_t attend(size_t layer, RowsView qkv, RowsView out);

 private:
  template <class Element>
  struct Head {
    Element* keys;
    Element* values;
  };

  template <class Element>
  void attend_as(size_t layer, RowsView qkv, RowsView out);
  template <class Element>
  void append(Head<Element> head, size_t kv_head, RowsView qkv) const;
  template <class Element>
  void attend_tokens(Head<Element> head, size_t kv_head, size_t first_token, RowsView qkv, RowsView out, size_t thread);

  Team& team_;
  const ModelConfig& config_;
  bool exact_;
  size_t positions_;                       // the context, in whole key blocks
  std::vector<Buffer<std::byte>> caches_;  // [layers] of [kv_heads, keys then values]
  Rows angles_;                            // [tokens, cosines then sines]
  Rows scores_;                            // [threads, max_queries * positions]
  size_t position_ = 0;
  size_t tokens_ = 0;
};

}  // namespace hotrow::cpu
