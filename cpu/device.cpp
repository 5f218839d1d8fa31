#include "cpu/device.h"

#include <algorithm>

#include "cpu/products/dense.h"
#include "runtime/base/units.h"
#include "runtime/decoder/decoder.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::cpu {

ProductLimits product_limits(const ModelConfig& config, size_t tokens) {
  ProductLimits limits{.products = config.experts, .tokens = tokens, .uses_per_token = config.experts_used};
  for (const Role role : roles) {
    limits.inputs = std::max(limits.inputs, config.inputs(role));
    limits.length = std::max(limits.length, padded_length(config.outputs(role)));
  }
  return limits;
}

Device::Device(Team& team, const Model& model, size_t context, size_t max_batch)
    : team_(team),
      model_(model),
      config_(model.config),
      context_(context),
      limits_(product_limits(config_, max_batch)),
      residual_(max_batch, config_.width),
      normed_(max_batch, config_.width),
      qkv_(max_batch, config_.outputs(Role::qkv)),
      attended_(max_batch, config_.size(Dim::queries)),
      gate_up_(max_batch * config_.experts_used, config_.outputs(Role::gate_up)),
      branch_(max_batch * config_.experts_used, std::max(config_.width, config_.experts)),
      sinks_(max_batch),
      choices_(max_batch * config_.experts_used),
      token_uses_(max_batch),
      list_(limits_),
      gathered_(team, limits_),
      batched_(team, limits_),
      vocabulary_(team, model),
      attention_(team, model, context, max_batch) {}

uint64_t Device::activation_bytes(const ModelConfig& config, size_t tokens) {
  const size_t shared = 2 * config.width + config.outputs(Role::qkv) + config.size(Dim::queries);
  const size_t for_each_use = (config.outputs(Role::gate_up) + config.width) * sizeof(float) +
                              2 * product_limits(config, tokens).inputs;  // int8 coefficients of two planes
  return tokens * (shared * sizeof(float) + config.experts_used * for_each_use);
}

void Device::run(const Batch& batch) {
  begin(batch);
  team_.stand_by([&] {
    embed();
    run_layers(config_, *this, 0, config_.layers);
    if (!batch.logits.empty()) predict();
  });
}

void Device::begin(const Batch& batch) {
  batch_ = batch;
  traffic_.tokens += batch.tokens.size();
  attention_.start_batch(batch.position, batch.tokens.size());
}

void Device::for_each_token(size_t count, FunctionRef<void(size_t token, size_t thread)> action) {
  constexpr size_t run = 8;
  team_.run(divide_up(count, run), [&](size_t task, size_t thread) {
    for (size_t token = task * run; token < std::min(count, (task + 1) * run); ++token) action(token, thread);
  });
}

void Device::embed() {
  for_each_token(batch_.tokens.size(), [&](size_t token, size_t thread) {
    vocabulary_.embed(batch_.tokens[token], residual_[token], thread);
  });
}

void Device::normalize(size_t index, Branch branch) {
  const Layer& layer = model_.layers[index];
  const std::vector<float>& weight = branch == Branch::attention ? layer.attention_norm : layer.ffn_norm;
  for_each_token(batch_.tokens.size(), [&](size_t token, size_t /*thread*/) {
    const float norm =
        team_.kernels().rms_norm(residual_[token], weight.data(), config_.width, config_.norm_epsilon, normed_[token]);
    if (branch == Branch::attention) sinks_[token] = is_sink(batch_.position + token, norm, layer.sink_norm);
  });
}

uint64_t Device::compute(std::span<const Product> products) {
  if (!model_.packing) {
    uint64_t bytes = 0;
    for (const Product& product : products) {
      bytes += multiply_source(team_, std::get<SourceMatrix>(*product.matrix), product.uses);
    }
    return bytes;
  }
  const bool every_row = batch_.reading == Reading::every_row;
  const float lambda = every_row ? 0 : model_.packing->threshold;
  if (batch_.tokens.size() == 1) return gathered_.multiply(products, lambda);
  return batched_.multiply(products, lambda, every_row && model_.packing->prefill_merges_planes);
}

void Device::multiply_share(size_t layer, Role role, const Handover& handover, std::span<const RowSplit> splits) {
  const std::vector<Matrix>& matrices = model_.layers[layer].matrices[role];
  const size_t per_token = config_.uses_per_token(role);
  const auto products =
      list_.group(matrices, splits, handover.choices, batch_.tokens.size() * per_token, [&](size_t use) {
        const size_t token = use / per_token;
        return MatrixUse{handover.inputs[role == Role::down ? use : token], handover.sums[use],
                         handover.choices.empty() ? 1 : handover.choices[use].weight, handover.sinks[token],
                         replay_ != nullptr
                             ? &replay_->rows()[replay_->rows_at(layer, role) + use * config_.inputs(role)]
                             : nullptr};
      });
  for (size_t p = 0; observer_ != nullptr && p < products.size(); ++p) {
    observer_->observe(layer, role, products[p].matrix - matrices.data(), products[p].uses);
  }
  if (!products.empty()) traffic_.layer_bytes += compute(products);
}

void Device::multiply(size_t layer, Role role) {
  const PerRole<RowsView> inputs{{normed_, attended_, normed_, gate_up_}};
  const PerRole<RowsView> outputs{{qkv_, branch_, gate_up_, branch_}};
  const auto choices = std::span(choices_).first(config_.routes(role) ? choices_.size() : 0);
  multiply_share(layer, role, {inputs[role], choices, sinks_.data(), outputs[role]}, {});
  if (role == Role::attention_out || role == Role::down) add_branch(role);
}

void Device::add_branch(Role role) {
  const size_t per_token = config_.uses_per_token(role);
  for_each_token(batch_.tokens.size(), [&](size_t token, size_t /*thread*/) {
    for (size_t use = token * per_token; use < (token + 1) * per_token; ++use) {
      const float weight = role == Role::down ? choices_[use].weight : 1;
      team_.kernels().add_scaled(residual_[token], branch_[use], weight * config_.residual_scale, config_.width);
    }
  });
}

void Device::attend(size_t layer) { attend(layer, qkv_, attended_); }

void Device::attend(size_t layer, RowsView qkv, RowsView attended) {
  traffic_.other_bytes += attention_.attend(layer, qkv, attended);
}

void Device::route(size_t layer) {
  const size_t tokens = batch_.tokens.size(), used = config_.experts_used;
  for (size_t token = 0; token < tokens; ++token) token_uses_[token] = {normed_[token], branch_[token]};
  traffic_.other_bytes += multiply_dense(team_, model_.layers[layer].router, std::span(token_uses_).first(tokens));
  for_each_token(tokens, [&](size_t token, size_t /*thread*/) {
    const std::span<const float> logits(branch_[token], config_.experts);
    const std::span<ExpertChoice> chosen = std::span(choices_).subspan(token * used, used);
    replay_ != nullptr ? replay_experts(logits, replay_->experts().subspan(layer * used, used), chosen)
                       : choose_experts(logits, chosen);
  });
}

void Device::activate(size_t /*layer*/) {
  for_each_token(batch_.tokens.size() * config_.experts_used, [&](size_t use, size_t /*thread*/) {
    team_.kernels().activate(config_.activation, gate_up_[use], gate_up_[use] + config_.neurons, config_.neurons);
  });
}

void Device::predict() {
  const size_t count = batch_.logits.size() / config_.vocabulary, first = batch_.tokens.size() - count;
  for_each_token(count, [&](size_t i, size_t /*thread*/) {
    team_.kernels().rms_norm(residual_[first + i], model_.final_norm.data(), config_.width, config_.norm_epsilon,
                             normed_[i]);
    token_uses_[i] = {normed_[i], &batch_.logits[i * config_.vocabulary]};
  });
  traffic_.other_bytes += vocabulary_.predict(std::span(token_uses_).first(count));
}

}  // namespace hotrow::cpu
