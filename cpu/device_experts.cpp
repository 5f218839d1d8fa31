// Routing, and what joins the experts' outputs.
#include <algorithm>

#include "cpu/device.h"

namespace hotrow::cpu {

void Device::choose_nudged(size_t layer, const float* logits, uint32_t* experts) const {
  const LayerSpec& spec = config_.specs[layer];
  const RouterRule rule = spec.router();
  const float nudge = priced_ != nullptr ? priced_->nudge_in(spec, batch_.reading) : 0;
  std::array<float, max_experts> nudged;
  for (size_t expert = 0; nudge > 0 && expert < rule.experts; ++expert)
    nudged[expert] = logits[expert] + (priced_->layers[layer].is_resident(spec, expert) ? nudge : 0);
  choose_experts(rule, nudge > 0 ? nudged.data() : logits, model_.layers[layer].vectors[Vector::selection_bias],
                 experts);
}

void Device::route(size_t layer) {
  const RouterRule rule = config_.specs[layer].router();
  const Layer& weights = model_.layers[layer];
  const std::vector<float>& bias = weights.vectors[Vector::router_bias];
  const std::vector<float>& shared_gate = weights.vectors[Vector::shared_gate];
  const size_t tokens = batch_.tokens.size();
  const std::vector<float>& expert_scales = weights.vectors[Vector::expert_scale];
  const bool own_norms = config_.specs[layer].has_expert_norms;
  const auto normalize_with = [&](Vector weight) {
    for_each_token(tokens, [&](size_t token, size_t /*thread*/) {
      team_.kernels().normalize(residual_[token], norm_of(layer, weight), routed_[token]);
    });
  };
  if (own_norms) normalize_with(Vector::router_norm);
  traffic_.other_bytes += stored_.multiply(weights.router, token_uses(own_norms ? routed_ : normed_, branch_, tokens));
  if (own_norms) normalize_with(Vector::experts_norm);
  if (config_.specs[layer].expert_latent_size() > 0) {
    traffic_.other_bytes += stored_.multiply(weights.expert_latents.down, token_uses(normed_, routed_, tokens));
  }
  for_each_token(tokens, [&](size_t token, size_t /*thread*/) {
    float* logits = branch_[token];
    team_.kernels().add_scaled(logits, bias.data(), 1, bias.size());
    std::array<uint32_t, max_experts_used> experts;
    choose_nudged(layer, logits, experts.data());
    if (replay_ != nullptr) std::copy_n(&replay_->experts()[replay_->experts_at(layer)], rule.used, experts.begin());
    weight_experts(rule, logits, experts.data(), &choices_[token * rule.used]);
    for (size_t use = token * rule.used; !expert_scales.empty() && use < (token + 1) * rule.used; ++use) {
      choices_[use].weight *= expert_scales[choices_[use].expert];
    }
    if (!shared_gate.empty()) shared_weights_[token] = weight_shared_expert(shared_gate, normed_[token]);
  });
  if (observer_ != nullptr) observer_->observe_choices(layer, std::span(choices_).first(tokens * rule.used));
}

void Device::multiply_experts(size_t layer, const ExpertHandover& handover, FunctionRef<bool(size_t)> is_ours) {
  const LayerSpec& spec = config_.specs[layer];
  const size_t per_token = spec.router().used, width = spec.down().outputs;
  if (observer_ != nullptr) observer_->observe_choices(layer, handover.choices);
  taken_uses_.clear();
  for (uint32_t use = 0; use < handover.choices.size(); ++use) {
    if (!is_ours(handover.choices[use].expert)) continue;
    choices_[taken_uses_.size()] = handover.choices[use];
    taken_uses_.push_back(use);
  }
  const auto multiply_taken = [&](const ProductSpec& product) {
    const auto use_at = [&](size_t index) {
      const size_t use = taken_uses_[index], token = use / per_token;
      return MatrixUse{.input = product.from == Port::neurons ? neuron_rows(product)[index] : handover.inputs[token],
                       .output = outputs_of(product)[index],
                       .weight = choices_[index].weight,
                       .sink = handover.sinks[token],
                       .price = price_of(product, choices_[index].expert),
                       .replay = replay_of(product, use)};
    };
    multiply_groups(product, list_.group(model_.matrices(product), {}, choices_, taken_uses_.size(), use_at));
  };
  multiply_taken(spec.gate_up());
  activate_uses(spec.gate_up(), taken_uses_.size());
  multiply_taken(spec.down());
  for_each_token(batch_.tokens.size(), [&](size_t token, size_t /*thread*/) {
    std::fill_n(handover.sums[token], width, 0.F);
    const size_t first = std::ranges::lower_bound(taken_uses_, token * per_token) - taken_uses_.begin();
    for (size_t index = first; index < taken_uses_.size() && taken_uses_[index] / per_token == token; ++index)
      team_.kernels().add_scaled(handover.sums[token], branch_[index], choices_[index].weight, width);
  });
}

// Into routed_. With expert norms, the shared expert's product then adds both to the residual.
void Device::sum_experts(const ProductSpec& down) {
  const Kernels& kernels = team_.kernels();
  const size_t per_token = down.uses_per_token;
  for_each_token(batch_.tokens.size(), [&](size_t token, size_t /*thread*/) {
    std::fill_n(routed_[token], down.outputs, 0.F);
    for (size_t use = token * per_token; use < (token + 1) * per_token; ++use) {
      kernels.add_scaled(routed_[token], branch_[use], choices_[use].weight, down.outputs);
    }
    if (!config_.specs[down.layer].has_expert_norms) return;
    kernels.normalize(routed_[token], norm_of(down.layer, Vector::experts_out_norm), routed_[token]);
  });
}

void Device::add_latent_experts(const ProductSpec& down) {
  const size_t tokens = batch_.tokens.size();
  sum_experts(down);
  traffic_.other_bytes +=
      stored_.multiply(model_.layers[down.layer].expert_latents.up, token_uses(routed_, branch_, tokens));
  for_each_token(tokens, [&](size_t token, size_t /*thread*/) {
    add_to_residual(token, branch_[token], 1, {0, config_.width});
  });
}

}  // namespace hotrow::cpu
