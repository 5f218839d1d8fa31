#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "runtime/base/token.h"
#include "runtime/model/activation.h"
#include "runtime/model/architecture.h"
#include "runtime/model/layer_spec.h"
#include "runtime/model/rope.h"

namespace hotrow {

// A model's small files by name: config.json, tokenizer.json and so on. A packed model carries them unchanged.
using Documents = std::map<std::string, std::string_view, std::less<>>;

constexpr size_t max_head_size = 256;  // in a recurrent mixer
constexpr size_t max_attention_head_size = 512;
constexpr size_t max_width = 65535;  // packed rows name their input in 16 bits

// Each layer gets a vector of its own for a token, from its rows of a projection and its columns of a table:
//
//   (norm(projection * embedding / sqrt(width)) + table[token] * sqrt(size)) / sqrt(2)
struct PerLayerEmbedding {
  size_t size = 0;    // 0 if the model has none
  size_t tokens = 0;  // in the table: the vocabulary, or more

  bool operator==(const PerLayerEmbedding&) const = default;
};

struct ModelConfig {
  const Architecture* architecture = nullptr;
  size_t layers = 0;
  size_t mtp_blocks = 0;  // for multi-token prediction, as announced. A source need not have them
  size_t width = 0;
  size_t vocabulary = 0;
  size_t vocabulary_width = 0;  // less than the width if embeddings are projected
  size_t assisted_width = 0;    // of the model that an assistant drafts for; 0 in any other
  size_t max_context = 0;
  std::vector<LayerSpec> specs;  // [layers]
  StreamSpec streams;            // as in every layer
  PerLayerEmbedding per_layer;
  bool tied_head = false;
  PerBiasGroup<bool>
      biased{};  // whether config.json gives those products a bias. A GGUF file says so only by its tensors
  std::array<size_t, 2> scale_block{};  // the outputs and inputs that share a scale in an 8-bit checkpoint, if it says

  NeuronRule neuron;
  bool norms_after = false;  // norms apply to the residual after each branch, not to the branch's input
  bool has_final_norm = true;
  float norm_epsilon = 0;
  float embedding_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;
  float logit_cap = 0;  // 0 for none

  Positions positions = Positions::rope;
  std::vector<Rope> ropes;          // those that layers use, so that a token's angles are computed once
  bool rope_adjacent = false;       // rotates neighbours, not element i with i + pairs
  std::vector<float> alibi_slopes;  // [heads] what a score loses for each position of distance; or empty

  bool operator==(const ModelConfig&) const = default;

  // For sizing buffers: the most that `size` gives for any layer, and for any product.
  template <class Size>
  size_t max_over_layers(Size size) const {
    size_t most = 0;
    for (const LayerSpec& layer : specs) most = std::max<size_t>(most, std::invoke(size, layer));
    return most;
  }
  template <class Size>
  size_t max_over_products(Size size) const {
    size_t most = 0;
    for (const LayerSpec& layer : specs) {
      for (const ProductSpec& product : layer.products) most = std::max<size_t>(most, std::invoke(size, product));
    }
    return most;
  }
  size_t residual_floats() const { return streams.count * width; }
  bool is_assistant() const { return assisted_width > 0; }
  size_t most_experts() const { return max_over_products(&ProductSpec::matrices); }
  size_t most_experts_used() const { return max_over_products(&ProductSpec::uses_per_token); }
  size_t most_neurons() const {
    return max_over_layers([](const LayerSpec& layer) { return layer.down().inputs; });
  }
  bool is_recurrent() const { return std::ranges::any_of(specs, &LayerSpec::is_recurrent); }
  bool has_router() const { return std::ranges::any_of(specs, &LayerSpec::has_router); }
  // Whether a NeuronFfn can stand for the layer's FFNs.
  bool can_predict_neurons(size_t layer) const;
  // Whether a later layer reads this one's KV cache.
  bool shares_cache(size_t layer) const;
  // The layers from this one on keep nothing of a token, so only the tokens that are to give logits need them.
  size_t first_stateless_layer() const;

  // The layers of an MtpBlock, numbered after the model's own. Empty if the architecture has none that hotrow keeps.
  std::vector<LayerSpec> mtp_specs() const;
  size_t mtp_weights() const;  // in its matrices. The counts below leave them out

  size_t layer_weights() const;         // in the matrices of all layers
  size_t active_layer_weights() const;  // those in the matrices that one token uses
  size_t side_weights()
      const;  // in the tables of per-layer embeddings and n-grams, and in the layers' matrices that are no products
  size_t parameters() const;
  double bits_per_parameter(uint64_t bytes) const {
    return 8.0 * static_cast<double>(bytes) / static_cast<double>(parameters());
  }

  size_t angle_count() const;
  // Writes angle_count() values: each RoPE's in turn.
  void rope_angles(size_t position, bool long_rope, float* out) const;
};

// Which keys of a config.json count.
enum class KeyScope {
  own,  // those of its architecture, as in transformers
  all,  // those of any architecture: for a config that is derived from a GGUF file, or that a pack was made for so
};

// Python writes an infinite setting as `Infinity`, which is not JSON. This puts a huge number in its place.
std::string with_finite_numbers(std::string_view json);

// Reads a config.json. `origin` names it in errors.
ModelConfig parse_config(std::string_view json, std::string_view origin, KeyScope scope = KeyScope::own);

}  // namespace hotrow
