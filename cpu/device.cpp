#include "cpu/device.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/units.h"
#include "runtime/decoder/decoder.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::cpu {
namespace {

ProductLimits product_limits(const LayerShape& shape, size_t rank, size_t tokens) {
  ProductLimits limits{
      .inputs = rank, .products = shape.experts, .tokens = tokens, .uses_per_token = shape.experts_used};
  for (const Role role : roles) {
    limits.inputs = std::max(limits.inputs, shape.inputs(role));
    limits.length = std::max(limits.length, padded_length(shape.outputs(role)));
  }
  return limits;
}

}  // namespace

Device::Device(Team& team, const Model& model, const Capacity& capacity, size_t max_batch)
    : team_(team),
      model_(model),
      config_(model.config),
      cache_(CacheLayout(model, capacity, max_batch)),
      limits_(product_limits(config_.largest, model.largest_rank(), max_batch)),
      residual_(max_batch, config_.width),
      normed_(max_batch, config_.width),
      qkv_(max_batch, config_.largest.outputs(Role::qkv)),
      attended_(max_batch, config_.largest.queries),
      gate_up_(max_batch * limits_.uses_per_token, config_.largest.outputs(Role::gate_up)),
      branch_(max_batch * limits_.uses_per_token, std::max({config_.width, limits_.products, model.largest_rank()})),
      sinks_(max_batch),
      choices_(max_batch * limits_.uses_per_token),
      token_uses_(max_batch),
      list_(limits_),
      gathered_(team, limits_),
      batched_(team, limits_),
      stored_(team, limits_, model.exact),
      neurons_(team, model),
      vocabulary_(team, model),
      attention_(team, model, cache_, max_batch) {}

uint64_t Device::activation_bytes(const ModelConfig& config, size_t tokens) {
  const LayerShape& shape = config.largest;
  const size_t shared = 2 * config.width + shape.outputs(Role::qkv) + shape.queries;
  const size_t for_each_use = (shape.outputs(Role::gate_up) + config.width) * sizeof(float) +
                              2 * product_limits(shape, 0, tokens).inputs;  // in int8, with their scales
  return tokens * (shared * sizeof(float) + shape.experts_used * for_each_use);
}

void Device::run(const Batch& batch) {
  begin(batch);
  embed();
  run_layers(model_, *this, 0, config_.layers);
  if (!batch.logits.empty()) predict();
}

void Device::begin(const Batch& batch) {
  model_.require_unchanged();
  batch_ = batch;
  traffic_.tokens += batch.tokens.size();
  cache_.begin(batch);
  attention_.start_batch(batch);
}

void Device::for_each_token(size_t count, FunctionRef<void(size_t token, size_t thread)> action) {
  constexpr size_t run = 8;
  team_.run(divide_up(count, run), [&](size_t task, size_t thread) {
    for (size_t token = task * run; token < std::min(count, (task + 1) * run); ++token) action(token, thread);
  });
}

std::span<const MatrixUse> Device::token_uses(RowsView inputs, RowsView outputs, size_t count) {
  for (size_t token = 0; token < count; ++token) token_uses_[token] = {inputs[token], outputs[token]};
  return std::span(token_uses_).first(count);
}

void Device::embed() {
  const size_t tokens = batch_.tokens.size();
  const bool projected = model_.project_in.data != nullptr;
  for_each_token(tokens, [&](size_t token, size_t thread) {
    vocabulary_.embed(batch_.tokens[token], (projected ? normed_ : residual_)[token], thread);
  });
  if (projected) traffic_.other_bytes += stored_.multiply(model_.project_in, token_uses(normed_, residual_, tokens));
  if (config_.positions != Positions::learned) return;
  for_each_token(tokens, [&](size_t token, size_t /*thread*/) {
    read_weights(model_.positions, config_.architecture->position_offset + batch_.place(token).position, 0,
                 config_.width, normed_[token]);
    team_.kernels().add_scaled(residual_[token], normed_[token], 1, config_.width);
  });
}

Norm Device::norm_of(const std::vector<float>& weight, const std::vector<float>& bias) const {
  return {weight.data(), bias.empty() ? nullptr : bias.data(), config_.width, config_.norm_epsilon};
}

Norm Device::norm_of(size_t layer, Branch branch) const {
  const auto& vectors = model_.layers[layer].vectors;
  return branch == Branch::attention ? norm_of(vectors[Vector::attention_norm], vectors[Vector::attention_norm_bias])
                                     : norm_of(vectors[Vector::ffn_norm], vectors[Vector::ffn_norm_bias]);
}

void Device::normalize(size_t layer, Branch branch) {
  const Norm norm = norm_of(layer, branch);
  for_each_token(batch_.tokens.size(), [&](size_t token, size_t /*thread*/) {
    const float length = team_.kernels().normalize(residual_[token], norm, normed_[token]);
    if (config_.norms_after) std::copy_n(residual_[token], config_.width, normed_[token]);
    if (branch == Branch::attention)
      sinks_[token] = is_sink(batch_.place(token).position, length, model_.layers[layer].sink_norm);
  });
}

uint64_t Device::compute(std::span<const Product> products) {
  if (!model_.packing) {
    return stored_.multiply(products, batch_.batch_invariant && batch_.tokens.size() >= least_gemm_uses);
  }
  const bool every_row = batch_.reading == Reading::every_row;
  const float lambda = every_row ? 0 : model_.packing->lambda;
  if (batch_.tokens.size() == 1) return gathered_.multiply(products, lambda);
  if (!every_row && batch_.tokens.size() <= max_shared_uses) return gathered_.multiply_shared(products, lambda);
  return batched_.multiply(products, lambda, every_row && model_.packing->prefill_merges_planes);
}

void Device::multiply_share(size_t layer, Role role, const Handover& handover, std::span<const RowSplit> splits) {
  const std::vector<Matrix>& matrices = model_.layers[layer].matrices[role];
  const LayerShape& shape = config_.shapes[layer];
  const size_t per_token = shape.uses_per_token(role);
  const auto products =
      list_.group(matrices, splits, handover.choices, batch_.tokens.size() * per_token, [&](size_t use) {
        const size_t token = use / per_token;
        return MatrixUse{
            handover.inputs[role == Role::down ? use : token], handover.sums[use],
            handover.choices.empty() ? 1 : handover.choices[use].weight, handover.sinks[token],
            replay_ != nullptr ? &replay_->rows()[replay_->rows_at(layer, role) + use * shape.inputs(role)] : nullptr};
      });
  for (size_t p = 0; observer_ != nullptr && p < products.size(); ++p) {
    observer_->observe(layer, role, products[p].matrix - matrices.data(), products[p].uses);
  }
  if (!products.empty()) traffic_.layer_bytes += compute(products);
  if (observer_ != nullptr) observer_->observe_outputs(layer, role, handover);
}

void Device::multiply(size_t layer, Role role) {
  const PerRole<RowsView> inputs{{normed_, attended_, normed_, gate_up_}};
  const PerRole<RowsView> outputs{{qkv_, branch_, gate_up_, branch_}};
  const auto choices = std::span(choices_).first(config_.shapes[layer].routes(role) ? choices_.size() : 0);
  multiply_share(layer, role, {inputs[role], choices, sinks_.data(), outputs[role]}, {});
  if (role == Role::attention_out || role == Role::down) add_branch(layer, role);
}

void Device::add_branch(size_t layer, Role role) {
  const Kernels& kernels = team_.kernels();
  const LayerShape& shape = config_.shapes[layer];
  const size_t per_token = shape.uses_per_token(role);
  const bool ffn = role == Role::down;
  const std::vector<float>& branch_norm =
      model_.layers[layer].vectors[ffn ? Vector::ffn_out_norm : Vector::attention_out_norm];
  for_each_token(batch_.tokens.size(), [&](size_t token, size_t /*thread*/) {
    for (size_t use = token * per_token; use < (token + 1) * per_token; ++use) {
      if (!branch_norm.empty()) kernels.normalize(branch_[use], norm_of(branch_norm, {}), branch_[use]);
      const float weight = shape.routes(role) ? choices_[use].weight : 1;
      kernels.add_scaled(residual_[token], branch_[use], weight * config_.residual_scale, config_.width);
    }
    if (config_.norms_after)
      kernels.normalize(residual_[token], norm_of(layer, ffn ? Branch::ffn : Branch::attention), residual_[token]);
  });
}

void Device::attend(size_t layer) { attend(layer, qkv_, attended_); }

void Device::attend(size_t layer, RowsView qkv, RowsView attended) {
  traffic_.other_bytes += attention_.attend(layer, qkv, attended);
}

void Device::route(size_t layer) {
  const LayerShape& shape = config_.shapes[layer];
  const std::vector<float>& bias = model_.layers[layer].vectors[Vector::router_bias];
  const size_t tokens = batch_.tokens.size(), used = shape.experts_used;
  traffic_.other_bytes += stored_.multiply(model_.layers[layer].router, token_uses(normed_, branch_, tokens));
  for_each_token(tokens, [&](size_t token, size_t /*thread*/) {
    team_.kernels().add_scaled(branch_[token], bias.data(), 1, bias.size());
    const std::span<const float> logits(branch_[token], shape.experts);
    const std::span<ExpertChoice> chosen = std::span(choices_).subspan(token * used, used);
    replay_ != nullptr ? replay_experts(logits, replay_->experts().subspan(replay_->experts_at(layer), used), chosen,
                                        config_.router_renormalizes)
                       : choose_experts(logits, chosen, config_.router_renormalizes);
  });
}

void Device::activate(size_t layer) {
  const LayerShape& shape = config_.shapes[layer];
  for_each_token(batch_.tokens.size() * shape.experts_used, [&](size_t use, size_t /*thread*/) {
    team_.kernels().activate(config_.neuron, gate_up_[use], gate_up_[use] + shape.neurons, shape.neurons);
  });
}

void Device::predict_neurons(size_t layer) {
  const NeuronFfn& ffn = *model_.layers[layer].neurons;
  const size_t tokens = batch_.tokens.size();
  traffic_.layer_bytes += stored_.multiply(ffn.reduce, token_uses(ffn.trained ? residual_ : normed_, branch_, tokens));
  if (ffn.trained) {
    for_each_token(tokens, [&](size_t token, size_t /*thread*/) {
      team_.kernels().activate({Activation::relu, false}, branch_[token], nullptr, ffn.rank());
    });
  }
  traffic_.layer_bytes += stored_.multiply(ffn.expand, token_uses(branch_, gate_up_, tokens));
}

void Device::multiply_neurons(size_t layer, const NeuronHandover& handover, std::span<const uint32_t> on_gpu) {
  for (size_t token = 0; observer_ != nullptr && token < batch_.tokens.size(); ++token) {
    observer_->observe_neurons(layer, {handover.inputs[token], config_.width},
                               {handover.scores[token], config_.shapes[layer].neurons});
  }
  traffic_.layer_bytes += neurons_.multiply(*model_.layers[layer].neurons, handover, batch_.tokens.size(), on_gpu);
}

void Device::add_neurons(size_t layer) {
  multiply_neurons(layer, {normed_, gate_up_, branch_}, {});
  const std::vector<float>& bias = model_.layers[layer].neurons->down.bias;
  for (size_t token = 0; token < batch_.tokens.size(); ++token)
    team_.kernels().add_scaled(branch_[token], bias.data(), 1, bias.size());
  add_branch(layer, Role::down);
}

RowsView Device::head_inputs(size_t count) {
  const size_t first = batch_.tokens.size() - count;
  for_each_token(count, [&](size_t i, size_t /*thread*/) {
    if (config_.has_final_norm) {
      team_.kernels().normalize(residual_[first + i], norm_of(model_.final_norm, model_.final_norm_bias), normed_[i]);
    } else {
      std::copy_n(residual_[first + i], config_.width, normed_[i]);
    }
  });
  if (model_.project_out.data == nullptr) return normed_;
  traffic_.other_bytes += stored_.multiply(model_.project_out, token_uses(normed_, branch_, count));
  return branch_;
}

void Device::predict() {
  const size_t count = batch_.logits.size() / config_.vocabulary;
  const auto uses = token_uses(head_inputs(count), {batch_.logits.data(), config_.vocabulary}, count);
  const auto* dense = std::get_if<DenseMatrix>(&model_.head);
  traffic_.other_bytes += dense != nullptr ? stored_.multiply(*dense, uses) : vocabulary_.predict(uses);
  finish_logits();
}

void Device::finish_logits() {
  // A packed head has applied the scale, since it picks the rows to refine by their distance in nats.
  const float scale = std::holds_alternative<DenseMatrix>(model_.head) ? config_.logit_scale : 1,
              cap = config_.logit_cap;
  std::atomic<bool> finite = true;
  team_.run(batch_.logits.size() / config_.vocabulary, [&](size_t token, size_t /*thread*/) {
    float* logits = &batch_.logits[token * config_.vocabulary];
    float zero = 0;
#pragma omp simd reduction(+ : zero)
    for (size_t i = 0; i < config_.vocabulary; ++i) zero += (logits[i] *= scale) * 0;
    if (std::isnan(zero)) finite = false;
    for (size_t i = 0; cap > 0 && i < config_.vocabulary; ++i) logits[i] = cap * std::tanh(logits[i] / cap);
  });
  model_.require_unchanged();
  if (!finite) model_.refuse_damaged_weights();
}

}  // namespace hotrow::cpu
