#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "runtime/base/units.h"
#include "runtime/model/router_rule.h"
#include "runtime/model/table.h"
#include "runtime/model/temperature.h"

// A layer as a value: what it computes, in which order, and with weights of which shapes.
namespace hotrow {

// The first position that the token at `position` sees. A window of 0 sees all.
constexpr size_t window_start(size_t window, size_t position) {
  return window > 0 && position >= window ? position + 1 - window : 0;
}

enum class QkNorm { none, each_head, all_heads };

struct AttentionSpec {
  size_t heads = 1;
  size_t kv_heads = 1;
  size_t head_size = 0;
  size_t window = 0;  // the positions that a token sees, its own included; 0 for all
  float scale = 1;    // on the scores
  QueryTemperature temperature;
  size_t rope_pairs = 0;   // that RoPE rotates, at the start of each head; 0 without RoPE
  size_t first_angle = 0;  // where its cosines, then its sines, lie among ModelConfig::rope_angles()
  QkNorm qk_norm = QkNorm::none;
  float qkv_limit = 0;           // clamps queries, keys and values after their norms; 0 for none
  bool has_null_logits = false;  // each head has a learned score for attending to nothing (gpt-oss's `sinks`)
  bool has_output_gate = false;  // qkv ends with a gate for each output, whose sigmoid multiplies it

  bool operator==(const AttentionSpec&) const = default;
  size_t queries() const { return heads * head_size; }
  size_t keys() const { return kv_heads * head_size; }
  size_t first_gate() const { return queries() + 2 * keys(); }
  size_t heads_per_kv_head() const { return heads / kv_heads; }
  size_t first_seen(size_t position) const { return window_start(window, position); }
};

// Gated DeltaNet. Queries, keys and values pass through a short causal convolution. Each value head then keeps a
// [key_size, value_size] state S in place of a KV cache:
//
//   S = decay * S,  S += k * (beta * (v - S'k))',  output = norm(S'q) * silu(gate)
//
// Its input is the queries, keys, values and gates, then each value head's beta, then each one's time step.
struct DeltaNetSpec {
  static constexpr float length_epsilon = 1e-6F;  // added to the squared length of a query or a key

  size_t key_heads = 1;
  size_t value_heads = 1;
  size_t key_size = 0;
  size_t value_size = 0;
  size_t taps = 1;           // of the convolution
  bool tiled_heads = false;  // value heads cycle through the key heads, as in GGUF; else neighbours share one

  bool operator==(const DeltaNetSpec&) const = default;
  size_t keys() const { return key_heads * key_size; }
  size_t values() const { return value_heads * value_size; }
  size_t channels() const { return 2 * keys() + values(); }  // of the convolution
  size_t first_beta() const { return channels() + values(); }
  size_t first_time_step() const { return first_beta() + value_heads; }
  size_t key_head_of(size_t value_head) const {
    return tiled_heads ? value_head % key_heads : value_head / (value_heads / key_heads);
  }

  // A sequence's state is each value head's S, with its columns padded, then the convolution's last inputs.
  static constexpr size_t column_multiple = 64;
  size_t head_state_floats() const { return key_size * round_up(value_size, column_multiple); }
  size_t state_floats() const { return value_heads * head_state_floats() + round_up((taps - 1) * channels(), 16); }
};

// The part of a layer through which tokens see one another.
using MixerSpec = std::variant<AttentionSpec, DeltaNetSpec>;

struct FfnSpec {
  size_t neurons = 0;  // in each expert, if there is a router
  bool gated = true;
  std::optional<RouterRule> router;
  bool has_output_gate = false;  // a shared expert's output is weighted by sigmoid(Vector::shared_gate . input)

  bool operator==(const FfnSpec&) const = default;
};
constexpr size_t max_ffns = 2;  // in a layer

// Each has a norm before it, and adds to the residual.
enum class Branch { mixer, ffn };

// Where a product reads or writes.
enum class Port {
  residual,  // read through the branch's norm; written by adding to it
  mixer,     // read as the mixer's output; written as its input
  neurons,   // of the product's FFN: read after the activation; written before it
};

struct MatrixTensor;

// A multiplication by weights. Matrices that share an input, such as Q, K and V, are the parts of one product.
struct ProductSpec {
  const MatrixTensor* tensor = nullptr;  // its entry in the registry (runtime/model/tensors.h)
  std::string_view name;                 // in packed files, profiles and traces
  size_t layer = 0;
  size_t index = 0;  // among the layer's products
  Port from = Port::residual;
  Port to = Port::residual;
  size_t ffn = 0;  // which of the layer's it belongs to, in Branch::ffn
  size_t inputs = 0;
  size_t outputs = 0;
  std::vector<size_t> parts;  // the outputs of each
  bool routed = false;
  size_t matrices = 1;        // one for each expert
  size_t uses_per_token = 1;  // one for each chosen expert

  bool operator==(const ProductSpec&) const = default;
  Branch branch() const { return from == Port::neurons || to == Port::neurons ? Branch::ffn : Branch::mixer; }
  size_t weights() const { return inputs * outputs; }  // in each matrix
};

// A value for each of a layer's products.
template <class T>
struct PerProduct : std::vector<T> {
  using std::vector<T>::vector;
  T& operator[](const ProductSpec& product) { return this->at(product.index); }
  const T& operator[](const ProductSpec& product) const { return this->at(product.index); }
};

struct LayerStep {
  enum Kind { normalize, route, multiply, mix, activate };
  Kind kind = multiply;
  size_t product = 0;  // the one that is multiplied; or that follows a norm or router; or that feeds the step

  bool operator==(const LayerStep&) const = default;
};

struct LayerSpec {
  size_t index = 0;
  size_t width = 0;
  MixerSpec mixer;
  // They read one input, and their outputs add up. Only the first can have a router; a second is its shared expert.
  std::vector<FfnSpec> ffns;
  bool parallel_branches = false;  // the mixer and the FFNs all read the layer's input
  bool has_norm_biases = false;    // LayerNorm, in place of RMSNorm
  bool has_output_norms = false;   // on each branch's output, before it is added

  // These follow from the rest, by complete().
  std::vector<ProductSpec> products;  // the mixer's, then two for each FFN
  std::vector<LayerStep> steps;       // in the order that every device runs them

  void complete();
  bool operator==(const LayerSpec&) const = default;

  bool is_recurrent() const { return !std::holds_alternative<AttentionSpec>(mixer); }
  const AttentionSpec& attention() const { return std::get<AttentionSpec>(mixer); }
  const DeltaNetSpec& delta_net() const { return std::get<DeltaNetSpec>(mixer); }
  const ProductSpec& mixer_input() const { return products.front(); }
  const ProductSpec& mixer_output() const { return products[products.size() - 2 * ffns.size() - 1]; }
  std::span<const ProductSpec> ffn_products(size_t ffn = 0) const {
    return std::span(products).last(2 * (ffns.size() - ffn)).first(2);
  }
  const ProductSpec& gate_up(size_t ffn = 0) const { return ffn_products(ffn).front(); }
  const ProductSpec& down(size_t ffn = 0) const { return ffn_products(ffn).back(); }

  bool has_router() const { return ffns.front().router.has_value(); }
  // Without a router, that of one expert which every token uses.
  RouterRule router() const { return ffns.front().router.value_or(RouterRule()); }
  std::span<const ProductSpec> routed_products() const { return ffn_products().first(has_router() ? 2 : 0); }

  // For a device that fuses steps. Whether nothing has been added to the residual when the product runs.
  bool sees_layer_input(const ProductSpec& product) const;
  bool ends_with(const ProductSpec& product) const { return steps.back().product == product.index; }
  // The layer's next product, or null if the mixer runs first or there is none.
  const ProductSpec* directly_after(const ProductSpec& product) const;
};

// The vectors that a layer can have. The registry says which it has, and their sizes.
enum class Vector {
  attention_norm,
  attention_norm_bias,
  ffn_norm,
  ffn_norm_bias,
  attention_out_norm,
  ffn_out_norm,
  query_norm,
  key_norm,
  null_logits,
  convolution,  // [taps, channels], the oldest input's first
  decay_rate,   // a head's decay is exp(rate * softplus(time step + bias))
  time_step_bias,
  state_norm,
  shared_gate,
  router_bias,
  selection_bias,
};
constexpr size_t vector_kinds = static_cast<size_t>(Vector::selection_bias) + 1;
template <class T>
using PerVector = Table<Vector, vector_kinds, T>;

struct BranchNorms {
  Vector input, input_bias, output;
};
constexpr BranchNorms norms_of(Branch branch) {
  if (branch == Branch::ffn) return {Vector::ffn_norm, Vector::ffn_norm_bias, Vector::ffn_out_norm};
  return {Vector::attention_norm, Vector::attention_norm_bias, Vector::attention_out_norm};
}

}  // namespace hotrow
