#pragma once

#include <vector>

#include "cpu/team.h"
#include "runtime/base/buffer.h"
#include "runtime/decoder/kv_cache.h"

namespace hotrow::cpu {

// Gated DeltaNet (see DeltaNetSpec), and the host's bytes of its states. A state costs memory once it is written.
class DeltaNet {
 public:
  // All three must outlive it.
  DeltaNet(Team& team, const Model& model, const KvCache& cache);

  // Takes the batch that the cache has begun through the layer. It leaves the queries, keys, values and betas in
  // `inputs` as the delta rule takes them, and the decays in place of the time steps. Returns the bytes of state that
  // the tokens see.
  uint64_t run(size_t layer, RowsView inputs, RowsView out);

 private:
  // Calls `action` for each run of tokens that update one state, with `count` floats of that state from `first` on.
  void for_each_run(size_t layer, size_t first, size_t count,
                    FunctionRef<void(size_t token, size_t end, float* part)> action) const;
  void prepare_head(size_t layer, size_t head, RowsView inputs) const;
  void prepare_rates(size_t layer, RowsView inputs) const;
  void update_head(size_t layer, size_t head, RowsView inputs, RowsView out) const;

  Team& team_;
  const Model& model_;
  const KvCache& cache_;
  std::vector<Buffer<float>> states_;  // [layers] of [states, state_floats]
};

}  // namespace hotrow::cpu
