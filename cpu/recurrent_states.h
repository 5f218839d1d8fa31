#pragma once

#include <vector>

#include "cpu/kernels/kernels.h"
#include "runtime/base/buffer.h"
#include "runtime/base/function_ref.h"
#include "runtime/decoder/kv_cache.h"

namespace hotrow::cpu {

// A layer's part of a sequence's state, which ends with the history of a convolution.
struct StateShape {
  size_t floats = 0;
  ConvolutionSpec convolution;
  Vector weights = Vector::convolution;
};

// The host's bytes of one kind of mixer's states. A state costs memory once it is written. All the functions are
// about the batch that the cache has begun, and threads may call them at once for different parts of a state.
class RecurrentStates {
 public:
  // The first three must outlive it. Only the kind of `mixer` counts.
  RecurrentStates(const Kernels& kernels, const Model& model, const KvCache& cache, const MixerSpec& mixer);
  RecurrentStates(const Kernels& kernels, const Model& model, const KvCache& cache, std::vector<StateShape> shapes);

  size_t tokens() const { return cache_.state_updates().size(); }
  uint64_t bytes_seen(size_t layer) const { return tokens() * cache_.layout().layers[layer].state_bytes; }

  // Calls `action` for each run of tokens that update one state, with `count` floats of that state from `first` on.
  void for_each_run(size_t layer, size_t first, size_t count,
                    FunctionRef<void(size_t token, size_t end, float* part)> action) const;
  // Convolves `count` of the layer's channels in place, at most Convolution::max_channels. Column 0 of `values` is
  // channel 0. The channels must be divided alike in every batch.
  void convolve(size_t layer, size_t first, size_t count, RowsView values) const;

 private:
  const Kernels& kernels_;
  const Model& model_;
  const KvCache& cache_;
  std::vector<StateShape> shapes_;     // [layers]
  std::vector<Buffer<float>> states_;  // [layers] of [states, floats]
};

}  // namespace hotrow::cpu
