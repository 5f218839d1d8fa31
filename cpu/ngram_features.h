#pragma once

#include "cpu/products/stored.h"
#include "cpu/recurrent_states.h"

namespace hotrow::cpu {

// Computes what NgramSpec describes.
class NgramFeatures {
 public:
  // All three must outlive it.
  NgramFeatures(Team& team, const Model& model, const KvCache& cache, size_t max_batch);
  static size_t floats_per_token(const ModelConfig& config);

  // The batch that the following calls are about. The cache has begun it. Its rows are requested from disk together,
  // and arrive while the earlier layers run.
  void start_batch(const Batch& batch);
  // Writes [tokens, features].
  void look_up(size_t layer, RowsView features) const;
  // Returns the bytes read.
  uint64_t add(size_t layer, RowsView streams);

 private:
  DenseMatrix row_of(size_t layer, size_t token, size_t head) const;
  void gate(size_t layer, size_t token, float* streams) const;

  Team& team_;
  const Model& model_;
  const KvCache& cache_;
  Batch batch_;
  std::vector<size_t> layers_;  // that have n-grams
  StoredProducts stored_;
  RecurrentStates histories_;
  Rows features_;  // [tokens, features]
  Rows values_;    // [tokens, width]
  Rows keys_;      // [tokens, the residual's floats], then the convolution's inputs and outputs
  Rows normed_;    // [tokens, the residual's floats]
  std::vector<MatrixUse> uses_;
};

}  // namespace hotrow::cpu
