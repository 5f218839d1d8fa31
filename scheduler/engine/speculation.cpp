#include "scheduler/engine/speculation.h"

#include <fmt/core.h>

#include <algorithm>

namespace hotrow {
namespace {

struct IsaCosts {
  PassCosts packed, packed_experts, stored, stored_experts;
};

// Measured on one thread (docs/speculation.md). More threads wait longer for memory, which favours a batch.
constexpr IsaCosts avx512_costs{{2.1F, 3.6F}, {2.7F, 4.4F}, {2.2F, 4.3F}, {3.1F, 5.0F}};
constexpr IsaCosts avx2_costs{{3.3F, 7.1F}, {3.4F, 6.5F}, {2.8F, 5.6F}, {3.4F, 6.0F}};
// The costs with experts are those of tokens that use a quarter of them. With a smaller share, few would meet.
constexpr size_t most_experts_per_use = 4;

}  // namespace

SpeculationPlan no_speculation(std::string_view reason) { return {.summary = fmt::format("off: {}", reason)}; }

SpeculationPlan plan_speculation(const Model& model, const cpu::Kernels& kernels, bool on_gpu) {
  const size_t all_experts = model.config.most_experts(), used = model.config.most_experts_used();
  if (model.exact) return no_speculation("--exact decodes one token at a time");
  if (model.config.is_recurrent()) return no_speculation("recurrent state cannot take back a rejected token");
  if (on_gpu) return no_speculation("the GPU's decode kernels take one token");
  if (&kernels == &cpu::scalar_kernels) return no_speculation("scalar kernels gain nothing from a batch");
  if (std::any_of(model.layers.begin(), model.layers.end(),
                  [](const Layer& layer) { return layer.neurons.has_value(); }))
    return no_speculation("with neuron predictors, each token reads its own rows");
  if (all_experts > most_experts_per_use * used)
    return no_speculation(fmt::format("tokens that use {} of {} experts share few", used, all_experts));

  const IsaCosts& costs = &kernels == &cpu::avx512_kernels ? avx512_costs : avx2_costs;
  const PassCosts& dense = model.packing ? costs.packed : costs.stored;
  const PassCosts& experts = model.packing ? costs.packed_experts : costs.stored_experts;
  return {speculate_by_lookup(model.config.has_router() ? experts : dense),
          fmt::format("up to {} tokens ahead where the text repeats itself; --no-speculation turns that off",
                      longest_pass - 1)};
}

}  // namespace hotrow
