#pragma once

#include "runtime/decoder/kv_cache.h"

namespace hotrow {

// Bytes that kernels have read from memory, counted for each token.
struct Traffic {
  uint64_t tokens = 0;
  uint64_t layer_bytes = 0;  // the layers' matrices: rows, scales and offsets
  uint64_t other_bytes = 0;  // the head, routers and the KV cache
  uint64_t gpu_bytes = 0;    // those of both that the GPU read
  uint64_t disk_bytes = 0;   // that came from disk first, where experts are paged; each counts once for a batch

  uint64_t bytes() const { return layer_bytes + other_bytes; }
  double bits_per_weight(size_t active_weights) const {
    return 8.0 * static_cast<double>(layer_bytes) / static_cast<double>(tokens * active_weights);
  }
  Traffic operator-(const Traffic& earlier) const {
    return {tokens - earlier.tokens, layer_bytes - earlier.layer_bytes, other_bytes - earlier.other_bytes,
            gpu_bytes - earlier.gpu_bytes, disk_bytes - earlier.disk_bytes};
  }
};

// A model on one device or two, used from one thread at a time.
class Backend {
 public:
  virtual ~Backend() = default;

  // Keep no reference to it across run(): recovery from a GPU's fault replaces it.
  virtual KvCache& cache() const = 0;
  virtual size_t max_batch() const = 0;
  // Whether a long batch sends weights to another device, which takes as long for few tokens as for many.
  virtual bool streams_weights() const { return false; }
  virtual Traffic traffic() const = 0;
  size_t context() const { return cache().layout().capacity.context; }
  size_t sequences() const { return cache().layout().capacity.sequences; }

  // Adds the tokens to their sequences, takes them through run_layers(), and computes the logits.
  virtual void run(const Batch& batch) = 0;
  // As SequenceState::fork(), which a backend with a drafter does in both.
  virtual size_t fork(size_t sequence, size_t source, size_t length) {
    return cache().sequence(sequence).fork(cache().sequence(source), length);
  }
};

}  // namespace hotrow
