#pragma once

#include "runtime/base/buffer.h"
#include "runtime/model/model.h"
#include "runtime/weights/precision_mix.h"

namespace hotrow {

struct RandomWeights {
  PrecisionMix mix = every_precision;
  float lambda = 0.004F;
  bool with_codes = true;  // without them a pack is good for planning only, and takes almost no memory
  // Of what each branch adds. Weak ones let the residual keep its statistics through many layers.
  float branch_rms = 0.05F;
  std::vector<WeightType> stored_types;  // that the matrices take in turn, in place of being packed
  unsigned seed = 1;
  size_t predictor_rank = 0;  // over 0, each layer that can has a neuron predictor, which picks half of the neurons
};

// A model of any size, made without a source. A pack has random codes, with scales that make some rows hotter than
// others, and frequencies to match. It gives realistic traffic and meaningless text. Its routers have no favourites.
// It has no per-layer embeddings or learned positions.
class RandomModel {
 public:
  RandomModel(std::string config_json, const RandomWeights& weights);
  RandomModel(const RandomModel&) = delete;

  const Model& model() const { return model_; }

  // A pack's sections.
  Bytes section(const ProductSpec& product, size_t expert) const {
    return matrices_[product.layer][product][expert].span();
  }
  Bytes embedding() const { return embedding_.span(); }
  Bytes head() const { return head_.span(); }

 private:
  DenseMatrix random_matrix(WeightType type, size_t outputs, size_t inputs, float gain = 1);
  void add_layer(const LayerSpec& spec);
  void add_predictor(const LayerSpec& spec);
  void store();
  void pack();

  std::string config_json_;
  RandomWeights weights_;
  unsigned seed_;
  std::vector<PerProduct<std::vector<Buffer<std::byte>>>> matrices_;  // [layers, products, experts]
  Buffer<std::byte> embedding_;
  Buffer<std::byte> head_;
  Model model_;
};

}  // namespace hotrow
