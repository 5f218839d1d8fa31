#pragma once

#include "cpu/recurrent_states.h"
#include "cpu/team.h"

namespace hotrow::cpu {

// Mamba-2 (see MambaSpec).
class Mamba {
 public:
  // All three must outlive it.
  Mamba(Team& team, const Model& model, const KvCache& cache)
      : team_(team), model_(model), states_(team.kernels(), model, cache, MambaSpec()) {}

  // Takes the batch that the cache has begun through the layer. It leaves x, B and C in `inputs` as the scan takes
  // them, and overwrites the gates. Returns the bytes of state that the tokens see.
  uint64_t run(size_t layer, RowsView inputs, RowsView out) const;

 private:
  void prepare_channels(size_t layer, size_t first, RowsView inputs) const;
  void scan_head(size_t layer, size_t head, RowsView inputs, RowsView out) const;
  void gate_and_normalize(size_t layer, float* gates, float* out) const;

  Team& team_;
  const Model& model_;
  RecurrentStates states_;
};

}  // namespace hotrow::cpu
