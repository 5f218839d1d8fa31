#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/base/token.h"
#include "runtime/model/activation.h"
#include "runtime/model/architecture.h"
#include "runtime/model/roles.h"
#include "runtime/model/rope.h"

namespace hotrow {

// A model's small files by name: config.json, tokenizer.json and so on. A packed model carries them unchanged.
using Documents = std::map<std::string, std::string_view, std::less<>>;

constexpr size_t max_head_size = 256;
constexpr size_t max_experts = 1024;
constexpr size_t max_experts_used = 32;
constexpr size_t max_width = 65535;  // packed rows name their input in 16 bits

// What can differ from one layer to the next, with the sizes of its products.
struct LayerShape {
  size_t width = 0;
  size_t queries = 0;
  size_t keys = 0;
  size_t neurons = 0;  // in the FFN, or in each expert
  bool gated = true;
  bool has_router = false;
  size_t experts = 1;  // a plain FFN counts as one expert that every token uses
  size_t experts_used = 1;
  size_t window = 0;  // the positions that a token sees, its own included; 0 for all
  size_t rope = 0;
  float attention_scale = 1;

  bool operator==(const LayerShape&) const = default;
  bool routes(Role role) const { return has_router && role >= Role::gate_up; }
  size_t inputs(Role role) const {
    return role == Role::attention_out ? queries : role == Role::down ? neurons : width;
  }
  size_t outputs(Role role) const {
    return role == Role::qkv ? queries + 2 * keys : role == Role::gate_up ? (gated ? 2 : 1) * neurons : width;
  }
  size_t matrices(Role role) const { return role >= Role::gate_up ? experts : 1; }
  size_t uses_per_token(Role role) const { return role >= Role::gate_up ? experts_used : 1; }
  size_t first_seen(size_t position) const { return window > 0 && position >= window ? position + 1 - window : 0; }
};

struct ModelConfig {
  const Architecture* architecture = nullptr;
  size_t layers = 0;
  size_t width = 0;
  size_t heads = 0;
  size_t kv_heads = 0;
  size_t head_size = 0;
  size_t vocabulary = 0;
  size_t vocabulary_width = 0;  // less than the width if embeddings are projected
  size_t max_context = 0;
  std::vector<LayerShape> shapes;  // [layers]
  LayerShape largest;              // of each size, for buffers
  bool tied_head = false;
  PerRole<bool> biased{};  // whether config.json gives each product a bias. A GGUF file says so only by its tensors
  std::array<size_t, 2> scale_block{};  // the outputs and inputs that share a scale in an 8-bit checkpoint, if it says

  NeuronRule neuron;
  bool router_renormalizes = true;  // or weights are shares of a softmax over all the experts
  bool parallel_branches = false;   // attention and the FFN both read the layer's input
  bool norms_after = false;         // norms apply to the residual after each branch, not to the branch's input
  bool has_final_norm = true;
  float norm_epsilon = 0;
  float qkv_limit = 0;  // 0 for none
  float embedding_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;
  float logit_cap = 0;  // 0 for none

  Positions positions = Positions::rope;
  std::vector<Rope> ropes;
  bool rope_adjacent = false;       // turns neighbours, not element i with i + pairs
  std::vector<float> alibi_slopes;  // [heads] what a score loses for each position of distance; or empty

  bool operator==(const ModelConfig&) const = default;
  bool has_router() const { return largest.has_router; }
  size_t size(Vector vector, size_t layer) const;  // 0 if the layer has none
  size_t layer_weights() const;                    // in the matrices of all layers
  size_t active_layer_weights() const;             // those in the matrices that one token uses
  size_t parameters() const;
  double bits_per_parameter(uint64_t bytes) const {
    return 8.0 * static_cast<double>(bytes) / static_cast<double>(parameters());
  }

  size_t rope_pairs() const { return ropes.empty() ? 0 : ropes.front().frequencies.size(); }
  size_t angle_count() const { return ropes.size() * 2 * rope_pairs(); }
  // Writes angle_count() values: each RoPE's in turn.
  void rope_angles(size_t position, bool long_rope, float* out) const;
};

// Which keys of a config.json count.
enum class KeyScope {
  own,  // those of its architecture, as in transformers
  all,  // those of any architecture: for a config that is derived from a GGUF file, or that a pack was made for so
};

// Reads a config.json. `origin` names it in errors.
ModelConfig parse_config(std::string_view json, std::string_view origin, KeyScope scope = KeyScope::own);

}  // namespace hotrow
