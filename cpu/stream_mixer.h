#pragma once

#include "cpu/products/stored.h"

namespace hotrow::cpu {

// RMSNorm of each `width` floats, with the weights at the same place. Returns the Euclidean norm of all of `x`.
float normalize_streams(const Kernels& kernels, const ModelConfig& config, const std::vector<float>& weight,
                        const float* x, float* out);

// Makes the input of a branch or of the head from the residual's streams, as StreamSpec describes.
class StreamMixer {
 public:
  // Both must outlive it.
  StreamMixer(Team& team, const Model& model, size_t max_batch);
  static size_t floats_per_token(const ModelConfig& config);

  // From [tokens, the residual's floats] to [tokens, width]. Both return the bytes read.
  uint64_t mix(size_t layer, Branch branch, RowsView streams, size_t tokens, RowsView out);
  uint64_t mix_for_head(RowsView streams, size_t tokens, RowsView out);

  // Of the last call.
  float length(size_t token) const { return lengths_[token]; }  // of all its streams
  std::span<const float> injection(size_t token) const { return {bottleneck_[token] + spec_.rank, spec_.count}; }
  RowsView projected() const { return projected_; }  // [rank + count] down * x and inject * x
  RowsView gates() const { return gates_; }          // before the sigmoid

 private:
  struct Weights {
    const std::vector<float>* norm;
    SourceMatrix down_and_inject;
    DenseMatrix up;
  };

  uint64_t mix(const Weights& weights, RowsView streams, size_t tokens, RowsView out);
  void activate(size_t token) const;
  void average(size_t token, float* out) const;

  Team& team_;
  const ModelConfig& config_;
  StreamSpec spec_;
  std::vector<Weights> weights_;  // [layers, branches], then the head's
  StoredProducts stored_;
  Rows normed_;      // [tokens, the residual's floats]
  Rows projected_;   // [tokens, rank + count]
  Rows bottleneck_;  // the same after the activations
  Rows gates_;       // [tokens, the residual's floats]
  std::vector<float> lengths_;
  std::vector<MatrixUse> uses_;
};

}  // namespace hotrow::cpu
