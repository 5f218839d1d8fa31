#pragma once

#include "cpu/recurrent_states.h"
#include "cpu/team.h"

namespace hotrow::cpu {

// Gated DeltaNet (see DeltaNetSpec).
class DeltaNet {
 public:
  // All three must outlive it.
  DeltaNet(Team& team, const Model& model, const KvCache& cache)
      : team_(team), model_(model), states_(team.kernels(), model, cache, DeltaNetSpec()) {}

  // Takes the batch that the cache has begun through the layer. It leaves the queries, keys, values and betas in
  // `inputs` as the delta rule takes them, and the decays in place of the time steps. Returns the bytes of state that
  // the tokens see.
  uint64_t run(size_t layer, RowsView inputs, RowsView out);

 private:
  void prepare_head(size_t layer, size_t head, RowsView inputs) const;
  void prepare_rates(size_t layer, RowsView inputs) const;
  void update_head(size_t layer, size_t head, RowsView inputs, RowsView out) const;

  Team& team_;
  const Model& model_;
  RecurrentStates states_;
};

}  // namespace hotrow::cpu
