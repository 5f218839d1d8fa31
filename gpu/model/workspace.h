#pragma once

#include "gpu/driver/arena.h"
#include "gpu/kernels/attention.h"
#include "gpu/kernels/head.h"
#include "gpu/kernels/products.h"
#include "gpu/kernels/recurrent.h"
#include "gpu/kernels/stored.h"
#include "predictor/placement/placement.h"

// The activations of the largest batch: on the card, and in pinned host memory.
namespace hotrow::gpu {

// A batch of up to this many tokens is bound by memory and by latency, not by arithmetic.
constexpr size_t short_batch = 16;
constexpr size_t head_queries = 8;  // tokens whose logits are computed at once

// Bytes read so far by the card's kernels.
struct ByteCounters {
  unsigned long long layers;
  unsigned long long others;  // the head, and matrices that are no products
};

// What one layer's mixer keeps between its kernels, for each token.
struct MixerScratch {
  MixerScratch(Arena& arena, const LayerSpec& layer, size_t tokens);

  uint32_t* query_halves = nullptr;
  float* queries = nullptr;  // latent attention's; or DeltaNet's, with its keys
  float* values = nullptr;   // those that come from keys; or Mamba's convolved inputs
  float* latent_queries = nullptr;
  float* latent_mixes = nullptr;
  float* index_queries = nullptr;
  PositionLists lists{};
};

// The same for mixing the residual's streams, and for adding n-grams to them.
struct StreamScratch {
  StreamScratch(Arena& arena, const ModelConfig& config, size_t tokens);

  float* normed = nullptr;  // [tokens, streams, width]
  float* products =
      nullptr;  // the gates, likewise; or the n-grams' keys and then their value, [tokens, streams + 1, width]
};

// All zero at the start. Rows are as long as the padded outputs of the product that writes them.
struct Workspace {
  // For batches of `shared_tokens`, of which the CPU may have a share, and for streamed ones of `tokens`.
  Workspace(Arena& arena, const Model& model, size_t shared_tokens, size_t tokens);

  Place* places = nullptr;
  float* angles = nullptr;         // [tokens, angle_count]
  float* residual = nullptr;       // [tokens]; with streams, only what the current branch adds to them
  float* streams = nullptr;        // [tokens, residual_stride()]
  float* mixed_streams = nullptr;  // [tokens] the current branch's input
  float* bottleneck = nullptr;     // [tokens, rank + streams] of that mix; it ends with the branch's injections
  float* layer_energy = nullptr;   // [tokens, energy_size] of the residual before attention
  float* ffn_energy = nullptr;     // the same after it
  float* qkv = nullptr;            // [tokens]
  float* attended = nullptr;       // [tokens, queries]
  std::array<float*, max_ffns> neuron_sums{};  // [uses] the outputs of gate_up, for each FFN
  float* branch = nullptr;                     // [uses] a batch's sums on their way to the residual
  float* host_sums = nullptr;                  // [tokens] the CPU's share of a product, or of the experts
  float* partial_sums = nullptr;               // [parts, uses] of a packed product, in a short batch
  void* mixer_scratch = nullptr;               // a MixerScratch or a StreamScratch, in the same memory as those two
  float* expert_sums = nullptr;                // [tokens] in a layer with expert norms, or experts in a latent space
  float* per_layer = nullptr;                  // [tokens, layers, size] embeddings
  CoefficientGroup* coefficients = nullptr;
  InputGroup* input_groups = nullptr;  // a PreparedInput's
  float* input_floats = nullptr;
  float* neuron_values = nullptr;  // [tokens, candidates]; before that, the middle of their predictor
  float* attention_partials = nullptr;
  uint32_t* attention_arrivals = nullptr;
  StateRun* state_runs = nullptr;
  float* router_logits = nullptr;
  ExpertChoice* choices = nullptr;
  ExpertChoice* shared_choices = nullptr;  // [tokens] of a shared expert with a gate
  uint32_t* expert_counts = nullptr;
  uint32_t* expert_lists = nullptr;
  HeadQuery* queries = nullptr;
  int8_t* query_values = nullptr;
  float* coarse_logits = nullptr;
  ByteCounters* counters = nullptr;
  uint32_t* spare_word = nullptr;
};

// Laid out twice over one pinned buffer: at its host address, and at its device address.
struct Mailbox {
  // Without `handovers`, there is no room for the CPU's share of a product or of a mixer.
  Mailbox(Arena& arena, const Model& model, const Placement& placement, bool handovers);

  Place* places = nullptr;
  StateRun* state_runs = nullptr;
  float* angles = nullptr;
  float* block_angles = nullptr;    // like `angles`, of the first position of an indexer's block
  float* residual = nullptr;        // [tokens, residual_stride()]
  float* ngram_features = nullptr;  // [the layers with n-grams, tokens, features]
  float* embeddings = nullptr;      // [tokens, width] for per-layer embeddings
  float* table_rows = nullptr;      // [tokens, layers, size] their other term
  float* inputs = nullptr;          // to the CPU: a product's input, or a mixer's
  float* sums = nullptr;            // from the CPU: its share, or a mixer's output
  float* expert_inputs = nullptr;   // [tokens] like those two, for the CPU's experts
  float* expert_sums = nullptr;
  float* scores = nullptr;  // to the CPU: a neuron predictor's
  ExpertChoice* choices = nullptr;
  bool* sinks = nullptr;
  uint32_t* expert_counts = nullptr;
  float* logits = nullptr;  // [head_queries, vocabulary]
  ByteCounters* counters = nullptr;
};

// The floats from one use's outputs to the next's.
uint32_t output_stride(const ProductSpec& product);
// From one token's residual, with all its streams, to the next's.
uint32_t residual_stride(const ModelConfig& config);
// Of the layers before this one, for each token.
size_t earlier_ngram_features(const ModelConfig& config, size_t layer);
// That the workspace has room for, in a short batch of packed products.
uint32_t most_parts(const ProductSpec& product, size_t tokens);
uint32_t coefficient_groups(size_t inputs);
// In a batch, as the size of a grid allows.
size_t most_batch_tokens(const ModelConfig& config);
uint64_t workspace_bytes(const Model& model, size_t shared_tokens, size_t streamed_tokens = 0);
uint64_t mailbox_bytes(const Model& model, const Placement& placement, bool handovers);

}  // namespace hotrow::gpu
