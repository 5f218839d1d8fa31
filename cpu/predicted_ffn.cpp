#include "cpu/predicted_ffn.h"

#include <algorithm>
#include <cmath>

namespace hotrow::cpu {
namespace {

// Measured on Zen 5 with Q4_0 rows: a batch costs as much as picking each neuron 6 times, and once more for every 6
// uses.
bool is_faster_together(std::span<const NeuronUse> group, float threshold) {
  constexpr size_t picks_to_unpack = 6, uses_per_pick = 6;
  const size_t picks_per_neuron = picks_to_unpack + group.size() / uses_per_pick;
  if (group.size() < picks_per_neuron) return false;
  size_t picks = 0;
  for (const NeuronUse& use : group)
    picks += std::count_if(use.scores, use.scores + use.count, [&](float score) { return score >= threshold; });
  return picks >= picks_per_neuron * group.front().count;
}

}  // namespace

NeuronUse NeuronWork::use(size_t index) const {
  const ProductSpec& down = layer.down(ffn);
  return {.first = layer.first_neuron(ffn, down.routed ? choices[index].expert : 0),
          .count = down.inputs,
          .input = rows.inputs[index / down.uses_per_token],
          .scores = rows.scores[index],
          .sums = rows.sums[index]};
}

void NeuronWork::leave_out(std::span<const uint32_t> neurons) const {
  for (size_t index = 0; index < uses(); ++index) {
    const NeuronUse own = use(index);
    const std::span<const uint32_t> of_expert(std::ranges::lower_bound(neurons, own.first),
                                              std::ranges::lower_bound(neurons, own.first + own.count));
    for (const uint32_t neuron : of_expert) own.scores[neuron - own.first] = -INFINITY;
  }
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

uint64_t PredictedFfn::multiply(const NeuronFfn& ffn, const NeuronWork& work, NeuronBatching batching) {
  uint64_t bytes = 0;
  single_uses_.clear();
  for_each_group(work, [&](std::span<const NeuronUse> group) {
    if (batching == NeuronBatching::always ||
        (batching == NeuronBatching::where_faster && is_faster_together(group, ffn.threshold))) {
      bytes += batched_.multiply(ffn, group);
    } else {
      single_uses_.insert(single_uses_.end(), group.begin(), group.end());
    }
  });
  return bytes + gathered_.multiply(ffn, single_uses_);
}

}  // namespace hotrow::cpu
