#pragma once

#include "cpu/recurrent_states.h"
#include "cpu/team.h"

namespace hotrow::cpu {

// LFM2's mixer (see ShortConvolutionSpec).
class ShortConvolution {
 public:
  // All three must outlive it.
  ShortConvolution(Team& team, const Model& model, const KvCache& cache)
      : team_(team), model_(model), states_(team.kernels(), model, cache, ShortConvolutionSpec()) {}

  // Takes the batch that the cache has begun through the layer. It leaves the convolution's sums in the place of x.
  // Returns the bytes of state that the tokens see.
  uint64_t run(size_t layer, RowsView inputs, RowsView out) const;

 private:
  Team& team_;
  const Model& model_;
  RecurrentStates states_;
};

}  // namespace hotrow::cpu
