#pragma once

#include <cmath>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "runtime/base/token.h"
#include "runtime/base/units.h"
#include "runtime/model/activation.h"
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

// Lets a token attend to only the best of the whole blocks of positions so far, and to the unfinished one:
//
//   score = the sum over heads of relu(rope(norm(query)) . rope(norm(the mean of the block's keys)))
//
// A block's RoPE is that of its first position. The indexer's input is each head's query, then the one key.
struct IndexerSpec {
  static constexpr size_t max_heads = 64, max_block = 64;

  size_t heads = 0;   // 0 without an indexer
  size_t size = 0;    // of a query or a key
  size_t block = 1;   // positions: a power of two
  size_t budget = 0;  // positions, in whole blocks

  bool operator==(const IndexerSpec&) const = default;
  size_t queries() const { return heads * size; }
  size_t whole_blocks(size_t position) const { return (position + 1) / block; }
  // Whether the token at `position` leaves any out.
  bool selects(size_t position) const { return heads > 0 && whole_blocks(position) * block > budget; }
  size_t selected_positions(size_t position) const { return budget + (position + 1) % block; }
};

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
  float qkv_limit = 0;            // clamps queries, keys and values after their norms; 0 for none
  bool has_null_logits = false;   // each head has a learned score for attending to nothing (gpt-oss's `sinks`)
  bool has_output_gate = false;   // qkv ends with a gate for each output, whose sigmoid multiplies it
  bool has_value_norm = false;    // on each head
  bool values_from_keys = false;  // qkv has no values: they are the keys, before their norm and RoPE
  // An earlier layer of the same shape, whose cache this one reads. qkv then has only the queries. An assistant's layer
  // names itself, and borrows another model's cache.
  std::optional<size_t> cache_source;
  // In a LatentAttentionSpec: the size of the one KV head's values, which are also the rest of its keys. After the
  // values, qkv then has the rest of each query.
  size_t latent_size = 0;
  IndexerSpec indexer;  // its input follows the gates

  bool operator==(const AttentionSpec&) const = default;
  size_t queries() const { return heads * head_size; }
  size_t keys() const { return kv_heads * head_size; }
  size_t first_gate() const { return queries() + 2 * keys(); }
  size_t first_index_query() const { return first_gate() + queries(); }
  size_t first_index_key() const { return first_index_query() + indexer.queries(); }
  size_t value_size() const { return latent_size > 0 ? latent_size : head_size; }
  size_t first_latent_query() const { return queries() + keys() + latent_size; }
  size_t heads_per_kv_head() const { return heads / kv_heads; }
  size_t first_seen(size_t position) const { return window_start(window, position); }
};

// Multi-head latent attention. A token caches one normalised latent vector, and one key for RoPE. A head's other keys
// and its values are linear in the latent, so those maps move to its query and its output:
//
//   score = (key_up * query) . latent + rope(rope_query) . rope(rope_key),  output = value_up * the mix of latents
//
// Its input is the queries, or what query_up makes them from after a norm; then the latent, then the key for RoPE.
// Each head's query ends with its part for RoPE.
struct LatentAttentionSpec {
  AttentionSpec cached;   // over the latents. Its heads are the parts for RoPE
  size_t query_rank = 0;  // 0 without query_up
  size_t key_size = 0;    // without the part for RoPE
  size_t value_size = 0;
  float norm_epsilon = 0;

  bool operator==(const LatentAttentionSpec&) const = default;
  size_t query_size() const { return key_size + cached.head_size; }
  size_t queries() const { return cached.heads * query_size(); }
  size_t values() const { return cached.heads * value_size; }
  size_t first_latent() const { return query_rank > 0 ? query_rank : queries(); }
  size_t first_rope_key() const { return first_latent() + cached.latent_size; }
};

// Causal and depthwise. A sequence's state ends with its last inputs.
struct ConvolutionSpec {
  static constexpr size_t max_taps = 16;

  size_t channels = 0;
  size_t taps = 1;
  bool has_bias = false;

  bool operator==(const ConvolutionSpec&) const = default;
  size_t history_floats() const { return round_up((taps - 1) * channels, 16); }
};

inline float softplus(float x) { return std::fmax(x, 0.F) + std::log1p(std::exp(-std::fabs(x))); }

// What a recurrent head keeps of its state. Less than exp(-30) counts as 0: it would leave denormals, which are slow.
inline float decay_over(float time_step, float rate) { return time_step * rate < -30 ? 0 : std::exp(time_step * rate); }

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
  size_t taps = 1;            // of the convolution
  bool tiled_heads = false;   // value heads cycle through the key heads, as in GGUF; else neighbours share one
  bool sigmoid_gate = false;  // in place of SiLU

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
  size_t state_floats() const { return value_heads * head_state_floats() + convolution().history_floats(); }
  ConvolutionSpec convolution() const { return {.channels = channels(), .taps = taps}; }
};

// Mamba-2. x, B and C pass through a short causal convolution and an activation. Each head then keeps a
// [state_size, head_size] state S, and the heads of a group share their B and C:
//
//   S = decay * S + B * (time_step * x)',  output = norm((S'C + skip * x) * silu(gate)), with a norm for each group
//
// Its input is the gates, x, B and C, then each head's time step.
struct MambaSpec {
  size_t heads = 1;
  size_t head_size = 0;
  size_t groups = 1;
  size_t state_size = 0;
  size_t taps = 1;
  bool has_convolution_bias = false;
  Activation activation = Activation::silu;
  float least_time_step = 0;
  float most_time_step = INFINITY;

  bool operator==(const MambaSpec&) const = default;
  size_t values() const { return heads * head_size; }
  size_t group_size() const { return values() / groups; }
  size_t group_of(size_t head) const { return head / (heads / groups); }
  size_t x_of(size_t head) const { return values() + head * head_size; }
  size_t b_of(size_t group) const { return 2 * values() + group * state_size; }
  size_t c_of(size_t group) const { return b_of(groups + group); }
  size_t first_time_step() const { return c_of(groups); }
  float time_step(float biased) const {
    return std::fmin(std::fmax(softplus(biased), least_time_step), most_time_step);
  }

  // A sequence's state is each head's S, with its columns padded, then the convolution's last inputs.
  static constexpr size_t column_multiple = 32;
  size_t head_state_floats() const { return state_size * round_up(head_size, column_multiple); }
  size_t state_floats() const { return heads * head_state_floats() + convolution().history_floats(); }
  ConvolutionSpec convolution() const {
    return {.channels = first_time_step() - values(), .taps = taps, .has_bias = has_convolution_bias};
  }
};

// LFM2's mixer. Its input is B, C and x, and its output is C * convolution(B * x).
struct ShortConvolutionSpec {
  ConvolutionSpec filter;  // of two taps or more

  bool operator==(const ShortConvolutionSpec&) const = default;
  size_t state_floats() const { return filter.history_floats(); }
  ConvolutionSpec convolution() const { return filter; }
};

// The layer is only its FFNs.
struct NoMixer {
  bool operator==(const NoMixer&) const = default;
};

// The part of a layer through which tokens see one another.
using MixerSpec =
    std::variant<AttentionSpec, LatentAttentionSpec, DeltaNetSpec, MambaSpec, ShortConvolutionSpec, NoMixer>;

struct FfnSpec {
  size_t neurons = 0;  // in each expert, if there is a router
  bool gated = true;
  std::optional<RouterRule> router;
  // If not 0, the experts' inputs and outputs have this size. The router reads x itself:
  //
  //   output = up * (the weighted sum of expert(down * x))
  size_t latent_size = 0;
  bool has_output_gate = false;    // a shared expert's output is weighted by sigmoid(Vector::shared_gate . input)
  bool has_expert_scales = false;  // Vector::expert_scale multiplies the router's weights
  // It runs after the others, reads the residual without a norm, and multiplies its neurons by the token's per-layer
  // embedding (see PerLayerEmbedding).
  bool takes_embedding = false;

  bool operator==(const FfnSpec&) const = default;
};
constexpr size_t max_ffns = 3;  // in a layer

// A residual of several streams, each of the model's width and each at first the embedding. A branch, and the head,
// read a mix of them in place of a norm:
//
//   x = norm(each stream),  input = the mean over streams of x * sigmoid(up * silu(down * x / count))
//
// A branch's output is added to each stream with the weight 2 * sigmoid(inject * x / count).
struct StreamSpec {
  static constexpr size_t max_count = 8;

  size_t count = 1;
  size_t rank = 0;  // between down and up; 0 for a plain residual

  bool operator==(const StreamSpec&) const = default;
};

// Features of the last few tokens, which are added to every stream at the start of a layer. Each head hashes one length
// of n-gram to a row of a table, and `features` are those rows together:
//
//   match = norm(the stream's part of key * features) . norm(stream) / sqrt(width)
//   gated = sigmoid(signed sqrt(match)) * value * features,  stream += gated + silu(convolution(norm(gated)))
//
// The convolution's taps lie `length` tokens apart.
struct NgramSpec {
  // From the dot product in `match`.
  HOTROW_SHARED static float gate(float dot, size_t width) {
    const float size = fmaxf(fabsf(dot) / sqrtf(static_cast<float>(width)), 1e-6F);
    return RouterRule::logistic(dot == 0 ? 0 : copysignf(sqrtf(size), dot));
  }

  size_t length = 0;  // of the longest n-gram; 0 in a layer without them
  size_t heads_per_length = 0;
  size_t row_size = 0;
  size_t rows = 0;
  size_t taps = 1;
  Token end_token = 0;  // it stands for the tokens before itself, and before the first

  bool operator==(const NgramSpec&) const = default;
  size_t heads() const { return length > 0 ? (length - 1) * heads_per_length : 0; }
  size_t features() const { return heads() * row_size; }
  size_t dilated_taps() const { return (taps - 1) * length + 1; }
};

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
  enum Kind { add_ngrams, normalize, route, multiply, mix, activate };
  Kind kind = multiply;
  size_t product = 0;  // the one that is multiplied; or that follows a norm or router; or that feeds the step

  bool operator==(const LayerStep&) const = default;
};

// The vectors that a layer can have. The registry says which it has, and their sizes.
enum class Vector {
  attention_norm,
  attention_norm_bias,
  ffn_norm,
  ffn_norm_bias,
  attention_out_norm,
  ffn_out_norm,
  router_norm,
  experts_norm,
  experts_out_norm,
  shared_out_norm,
  embedding_out_norm,
  output_scale,
  query_norm,
  key_norm,
  value_norm,
  query_rank_norm,
  latent_norm,
  null_logits,
  index_query_norm,
  index_key_norm,
  ngram_key_norm,
  ngram_stream_norm,
  ngram_gated_norm,
  ngram_convolution,  // as `convolution`, with zeros between its taps
  convolution,        // [taps, channels], the oldest input's first
  convolution_bias,
  skip,
  decay_rate,  // a head's decay is exp(rate * softplus(time step + bias))
  time_step_bias,
  state_norm,
  shared_gate,
  expert_scale,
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

struct LayerSpec {
  size_t index = 0;
  size_t width = 0;
  StreamSpec streams;
  NgramSpec ngrams;
  MixerSpec mixer;
  // They read one state of the residual, and their outputs add up. Only the first can have a router; the second is then
  // its shared expert. One that takes an embedding comes last. A layer with a mixer may have none.
  std::vector<FfnSpec> ffns;
  bool parallel_branches = false;  // the mixer and the FFNs all read the layer's input
  bool has_norm_biases = false;    // LayerNorm, in place of RMSNorm
  bool has_output_norms = false;   // on each branch's output, before it is added
  // The router and the experts each have an input norm of their own. The experts' sum and the shared expert each have
  // an output norm, before the branch's.
  bool has_expert_norms = false;
  bool has_output_scale = false;  // Vector::output_scale multiplies the residual at the layer's end

  // These follow from the rest, by complete().
  std::vector<ProductSpec> products;  // the mixer's, then two for each FFN
  std::vector<LayerStep> steps;       // in the order that every device runs them

  void complete();
  bool operator==(const LayerSpec&) const = default;

  bool has_streams() const { return streams.count > 1; }
  size_t residual_floats() const { return streams.count * width; }
  bool has_ngrams() const { return ngrams.length > 0; }
  // A sequence keeps its last inputs beside the mixer's state.
  ConvolutionSpec ngram_convolution() const {
    return {.channels = has_ngrams() ? residual_floats() : 0, .taps = ngrams.dilated_taps()};
  }
  bool has_mixer() const { return !std::holds_alternative<NoMixer>(mixer); }
  bool attends() const { return std::holds_alternative<AttentionSpec>(mixer) || has_latents(); }
  bool has_latents() const { return std::holds_alternative<LatentAttentionSpec>(mixer); }
  bool is_recurrent() const { return has_mixer() && !attends(); }
  std::string_view mixer_name() const;  // in traces
  size_t state_floats() const;          // of one sequence, in the mixer
  const DeltaNetSpec& delta_net() const { return std::get<DeltaNetSpec>(mixer); }
  const MambaSpec& mamba() const { return std::get<MambaSpec>(mixer); }

  // For a part that the layer lacks, each of these gives one of size 0.
  const AttentionSpec& attention() const;
  const LatentAttentionSpec& latent_attention() const;
  ConvolutionSpec convolution() const;
  const ProductSpec& mixer_input() const;
  const ProductSpec& mixer_output() const;
  std::span<const ProductSpec> ffn_products(size_t ffn = 0) const;
  const ProductSpec& gate_up(size_t ffn = 0) const;
  const ProductSpec& down(size_t ffn = 0) const;
  const FfnSpec& ffn_of(const ProductSpec& product) const;

  bool has_router() const { return !ffns.empty() && ffns.front().router.has_value(); }
  // Without a router, that of one expert which every token uses.
  RouterRule router() const { return ffns.empty() ? RouterRule() : ffns.front().router.value_or(RouterRule()); }
  size_t expert_latent_size() const { return ffns.empty() ? 0 : ffns.front().latent_size; }
  bool in_latent_space(const ProductSpec& product) const { return ffn_of(product).latent_size > 0; }
  std::span<const ProductSpec> routed_products() const { return ffn_products().first(has_router() ? 2 : 0); }

  bool takes_embedding(const ProductSpec& product) const { return ffn_of(product).takes_embedding; }
  // Whether it is the shared expert's, in a layer with expert norms.
  bool joins_experts(const ProductSpec& product) const { return has_expert_norms && product.ffn == 1; }
  // Of a product that reads the residual through a norm, and of one that adds to it.
  Vector input_norm(const ProductSpec& product) const;
  Vector output_norm(const ProductSpec& product) const;
  // The layer's neurons in one numbering: those of each expert of each FFN in turn.
  size_t first_neuron(size_t ffn, size_t expert = 0) const;
  size_t all_neurons() const { return first_neuron(ffns.size()); }
  float active_neuron_share() const;  // of those, in the experts that a token uses
  // A token's floats at the mixer's input. Attention has room for keys and values even if the product gives none.
  size_t mixer_input_floats() const;

  // For a device that fuses steps. Whether nothing has been added to the residual when the product runs.
  bool sees_layer_input(const ProductSpec& product) const;
  bool ends_with(const ProductSpec& product) const { return steps.back().product == product.index; }
  // The layer's next product, or null if the mixer runs first or there is none.
  const ProductSpec* directly_after(const ProductSpec& product) const;
};

}  // namespace hotrow
