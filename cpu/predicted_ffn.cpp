#include "cpu/predicted_ffn.h"

#include <algorithm>

namespace hotrow::cpu {

NeuronUse NeuronWork::use(size_t index) const {
  const ProductSpec& down = layer.down(ffn);
  return {.first = layer.first_neuron(ffn, down.routed ? choices[index].expert : 0),
          .count = down.inputs,
          .input = rows.inputs[index / down.uses_per_token],
          .scores = rows.scores[index],
          .sums = rows.sums[index]};
}

PredictedFfn::PredictedFfn(Team& team, const Model& model, StoredProducts& stored, size_t max_batch)
    : gathered_(team, model), batched_(team, model.config, stored, max_batch) {
  uses_.reserve(max_batch * model.config.most_experts_used());
  single_uses_.reserve(uses_.capacity());
}

void PredictedFfn::for_each_group(const NeuronWork& work, FunctionRef<void(std::span<const NeuronUse>)> action) {
  uses_.clear();
  for (size_t index = 0; index < work.uses(); ++index) uses_.push_back(work.use(index));
  std::ranges::sort(uses_, {}, [](const NeuronUse& use) { return std::pair(use.first, use.input); });
  for (auto first = uses_.begin(); first != uses_.end();) {
    const auto end = std::ranges::upper_bound(first, uses_.end(), first->first, {}, &NeuronUse::first);
    action({first, end});
    first = end;
  }
}

uint64_t PredictedFfn::score(const NeuronFfn& ffn, const NeuronWork& work, bool always_gemm) {
  uint64_t bytes = 0;
  for_each_group(work, [&](std::span<const NeuronUse> group) { bytes += batched_.score(ffn, group, always_gemm); });
  return bytes;
}

uint64_t PredictedFfn::multiply(const NeuronFfn& ffn, const NeuronWork& work, size_t least_batch) {
  uint64_t bytes = 0;
  single_uses_.clear();
  for_each_group(work, [&](std::span<const NeuronUse> group) {
    if (group.size() >= least_batch) {
      bytes += batched_.multiply(ffn, group);
    } else {
      single_uses_.insert(single_uses_.end(), group.begin(), group.end());
    }
  });
  return bytes + gathered_.multiply(ffn, single_uses_);
}

}  // namespace hotrow::cpu
