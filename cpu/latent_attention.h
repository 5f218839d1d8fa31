#pragma once

#include "cpu/attention.h"
#include "cpu/products/stored.h"

namespace hotrow::cpu {

// What latent attention (see LatentAttentionSpec) does before and after it attends over the cache.
class LatentAttention {
 public:
  // All three must outlive it.
  LatentAttention(Team& team, const Model& model, CachedAttention& attention, size_t max_batch);

  static size_t floats_per_token(const ModelConfig& config);

  // For the batch that the attention has started. It leaves `inputs` as they are after their norms. Returns the bytes
  // of weights and cache that the tokens see. For `always_gemm`, see StoredProducts.
  uint64_t attend(size_t layer, size_t tokens, bool always_gemm, RowsView inputs, RowsView out);

 private:
  struct Heads {
    std::vector<Matrix> query_up;          // one, or none
    std::vector<Matrix> key_up, value_up;  // [heads]
  };
  // Each head's part of a row starts `step` columns after the last one's.
  struct Columns {
    RowsView rows;
    size_t step;
  };

  void normalize(size_t layer, float* inputs) const;
  uint64_t multiply(std::span<const Matrix> heads, Columns from, Columns to);

  Team& team_;
  const Model& model_;
  CachedAttention& attention_;
  std::vector<Heads> layers_;
  StoredProducts stored_;
  Rows queries_;  // [tokens, queries]
  Rows qkv_;      // [tokens] as CachedAttention takes it
  Rows mixes_;    // [tokens, heads * latent_size]
  std::vector<Product> products_;
  std::vector<MatrixUse> uses_;  // [heads, tokens]
  size_t tokens_ = 0;
  bool always_gemm_ = false;
};

}  // namespace hotrow::cpu
