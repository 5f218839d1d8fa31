#pragma once

#include "cpu/products/batched_neurons.h"

namespace hotrow::cpu {

// A batch's part in one FFN of a layer with a NeuronFfn.
struct NeuronWork {
  const LayerSpec& layer;
  size_t ffn = 0;
  size_t tokens = 0;
  std::span<const ExpertChoice> choices;  // [uses] if the FFN has a router
  struct {
    RowsView inputs;  // [tokens]
    RowsView scores;  // [uses, neurons]
    RowsView sums;    // [uses, width]
  } rows;

  size_t uses() const { return tokens * layer.down(ffn).uses_per_token; }
  NeuronUse use(size_t index) const;
  // Lowers the scores of these of the layer's neurons, so that none is picked. They are in ascending order.
  void leave_out(std::span<const uint32_t> neurons) const;
};

// When a group of uses goes together, which reads every row of gate and up.
enum class NeuronBatching : uint8_t { never, where_faster, always };

// Groups a batch's uses of a NeuronFfn by expert, and takes each group together or a use at a time.
class PredictedFfn {
 public:
  // All three must outlive it.
  PredictedFfn(Team& team, const Model& model, StoredProducts& stored, size_t max_batch);

  // Both return the bytes read. The inputs of this one are the outputs of `reduce`.
  uint64_t score(const NeuronFfn& ffn, const NeuronWork& work, bool always_gemm);
  uint64_t multiply(const NeuronFfn& ffn, const NeuronWork& work, NeuronBatching batching);

 private:
  void for_each_group(const NeuronWork& work, FunctionRef<void(std::span<const NeuronUse>)> action);

  NeuronProducts gathered_;
  BatchedNeurons batched_;
  std::vector<NeuronUse> uses_;
  std::vector<NeuronUse> single_uses_;
};

}  // namespace hotrow::cpu
