#pragma once

#include "runtime/decoder/kv_cache.h"
#include "runtime/model/roles.h"

namespace hotrow {

enum class Branch { attention, ffn };

// Bytes that kernels have read from memory, counted for each token.
struct Traffic {
  uint64_t tokens = 0;
  uint64_t layer_bytes = 0;  // the layers' matrices: rows, scales and offsets
  uint64_t other_bytes = 0;  // the head, routers and the KV cache
  uint64_t gpu_bytes = 0;    // those of both that the GPU read

  uint64_t bytes() const { return layer_bytes + other_bytes; }
  double bits_per_weight(size_t active_weights) const {
    return 8.0 * static_cast<double>(layer_bytes) / static_cast<double>(tokens * active_weights);
  }
  Traffic operator-(const Traffic& earlier) const {
    return {tokens - earlier.tokens, layer_bytes - earlier.layer_bytes, other_bytes - earlier.other_bytes,
            gpu_bytes - earlier.gpu_bytes};
  }
};

// The steps that a layer is written in. A device owns the activations and the KV cache, and is free to fuse a step
// into the next one.
class LayerSteps {
 public:
  virtual void normalize(size_t layer, Branch branch) = 0;  // residual -> the input of qkv, the router and gate_up
  virtual void multiply(size_t layer, Role role) = 0;       // attention_out and down add to the residual
  virtual void attend(size_t layer) = 0;                    // qkv -> RoPE -> KV cache -> the input of attention_out
  virtual void route(size_t layer) = 0;                     // picks each token's experts
  virtual void activate(size_t layer) = 0;                  // gate_up -> the input of down
  // In place of the last three and their products, in a layer with a NeuronFfn.
  virtual void predict_neurons(size_t layer) = 0;
  virtual void add_neurons(size_t layer) = 0;

 protected:
  ~LayerSteps() = default;
};

// A model on one device or two, used from one thread at a time.
class Backend {
 public:
  virtual ~Backend() = default;

  // Keep no reference to it across run(): recovery from a GPU's fault replaces it.
  virtual KvCache& cache() const = 0;
  virtual size_t max_batch() const = 0;
  virtual Traffic traffic() const = 0;
  size_t context() const { return cache().layout().capacity.context; }
  size_t sequences() const { return cache().layout().capacity.sequences; }

  // Adds the tokens to their sequences, takes them through run_layers(), and computes the logits.
  virtual void run(const Batch& batch) = 0;
};

}  // namespace hotrow
