#include "scheduler/packing/layer_gradient.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/products/dense.h"
#include "scheduler/packing/attention_gradient.h"

namespace hotrow {
namespace {

void clear(RowsView rows, size_t count, size_t width) {
  for (size_t row = 0; row < count; ++row) std::fill_n(rows[row], width, 0.F);
}

}  // namespace

LayerGradient::LayerGradient(cpu::Device& device, size_t layer, ProductObserver& inputs)
    : device_(device),
      model_(device.model()),
      layer_(layer),
      shape_(model_.config.shapes[layer]),
      inputs_(inputs),
      at_outputs_(device.max_batch() * shape_.experts_used,
                  std::max({shape_.width, shape_.outputs(Role::qkv), shape_.outputs(Role::gate_up)})),
      at_weights_(device.max_batch() * shape_.experts_used) {
  for (const Role role : roles) {
    records_[role] = {{device.max_batch(), shape_.width},
                      {device.max_batch() * shape_.uses_per_token(role), shape_.outputs(role)}};
    at_inputs_[role] = {device.max_batch() * shape_.uses_per_token(role), shape_.inputs(role)};
  }
}

void LayerGradient::observe(size_t layer, Role role, size_t expert, std::span<const MatrixUse> uses) {
  inputs_.observe(layer, role, expert, uses);
}

void LayerGradient::observe_outputs(size_t /*layer*/, Role role, const Handover& handover) {
  order_.push_back(role);
  const Record& record = records_[role];
  for (size_t t = 0; t < device_.batch_tokens(); ++t) {
    std::copy_n(device_.residual(t).data(), shape_.width, record.residual[t]);
  }
  for (size_t use = 0; use < uses(role); ++use) {
    std::copy_n(handover.sums[use], shape_.outputs(role), record.outputs[use]);
  }
  sinks_ = handover.sinks;
  if (role == Role::qkv) turned_ = handover.sums;
  if (shape_.routes(role)) choices_.assign(handover.choices.begin(), handover.choices.begin() + uses(role));
}

std::span<const ExpertChoice> LayerGradient::choices(Role role) const {
  return std::span(choices_).first(shape_.routes(role) ? choices_.size() : 0);
}

// Undoes the adding of a branch to the residual.
void LayerGradient::back_through_sum(Role role, RowsView gradient) {
  const cpu::Kernels& kernels = device_.team().kernels();
  const ModelConfig& config = model_.config;
  const Record& record = records_[role];
  const bool ffn = role == Role::down;
  const std::vector<float>& norm =
      model_.layers[layer_].vectors[ffn ? Vector::ffn_out_norm : Vector::attention_out_norm];
  const size_t per_token = shape_.uses_per_token(role), width = shape_.width;
  device_.team().run(device_.batch_tokens(), [&](size_t t, size_t /*thread*/) {
    const auto weight = [&](size_t use) { return shape_.routes(role) ? choices_[use].weight : 1; };
    for (size_t use = t * per_token; use < (t + 1) * per_token; ++use) {
      float* added = at_outputs_[use];
      std::copy_n(record.outputs[use], width, added);
      if (!norm.empty()) kernels.normalize(added, device_.norm_of(norm, {}), added);
      kernels.add_scaled(record.residual[t], added, weight(use) * config.residual_scale, width);
    }
    if (config.norms_after) {
      back_through_norm(device_.norm_of(layer_, ffn ? Branch::ffn : Branch::attention), record.residual[t],
                        gradient[t]);
    }
    for (size_t use = t * per_token; use < (t + 1) * per_token; ++use) {
      float* out = at_outputs_[use];
      if (shape_.routes(role))
        at_weights_[use] = config.residual_scale * std::inner_product(out, out + width, gradient[t], 0.F);
      std::fill_n(out, width, 0.F);
      kernels.add_scaled(out, gradient[t], weight(use) * config.residual_scale, width);
      if (!norm.empty()) back_through_norm(device_.norm_of(norm, {}), record.outputs[use], out);
    }
  });
}

// By central differences, which serve every activation.
void LayerGradient::back_through_activation() {
  constexpr float step = 1.F / 256;
  const size_t neurons = shape_.neurons;
  const Rows scratch(2 * device_.team().threads(), shape_.outputs(Role::gate_up));
  device_.team().run(uses(Role::gate_up), [&](size_t use, size_t thread) {
    for (size_t first = 0; first < shape_.outputs(Role::gate_up); first += neurons) {
      float *above = scratch[2 * thread], *below = scratch[2 * thread + 1];
      for (float* moved : {above, below}) {
        std::copy_n(records_[Role::gate_up].outputs[use], shape_.outputs(Role::gate_up), moved);
        const float change = moved == above ? step : -step;
#pragma omp simd
        for (size_t n = first; n < first + neurons; ++n) moved[n] += change;
        device_.team().kernels().activate(model_.config.neuron, moved, moved + neurons, neurons);
      }
      const float* given = at_inputs_[Role::down][use];
      float* out = at_outputs_[use] + first;
#pragma omp simd
      for (size_t n = 0; n < neurons; ++n) out[n] = given[n] * (above[n] - below[n]) / (2 * step);
    }
  });
}

void LayerGradient::back_through_product(Role role) {
  const size_t inputs = shape_.inputs(role), outputs = shape_.outputs(role);
  const auto add = [&](size_t expert, RowsView rows, size_t count, RowsView sums) {
    clear(sums, count, inputs);
    for (const SourceMatrix::Part& part : std::get<SourceMatrix>(model_.layers[layer_].matrices[role][expert]).parts) {
      cpu::add_transposed_product(device_.team(), part.weights, rows, count, sums);
      rows = rows.from_column(part.weights.outputs);
    }
  };
  if (!shape_.routes(role)) return add(0, at_outputs_, uses(role), at_inputs_[role]);
  const Rows rows(device_.batch_tokens(), outputs), sums(device_.batch_tokens(), inputs);
  for (size_t expert = 0; expert < shape_.experts; ++expert) {
    std::vector<size_t> users;
    for (size_t use = 0; use < choices_.size(); ++use) {
      if (choices_[use].expert == expert) users.push_back(use);
    }
    if (users.empty()) continue;
    for (size_t i = 0; i < users.size(); ++i) std::copy_n(at_outputs_[users[i]], outputs, rows[i]);
    add(expert, rows, users.size(), sums);
    for (size_t i = 0; i < users.size(); ++i) std::copy_n(sums[i], inputs, at_inputs_[role][users[i]]);
  }
}

// Leaves out the experts that were not chosen, whose logits count only in a router that does not renormalise.
void LayerGradient::back_through_router() {
  std::vector<float> row(shape_.width);
  for (size_t first = 0; first < choices_.size(); first += shape_.experts_used) {
    const size_t end = first + shape_.experts_used;
    float mean = 0;
    for (size_t use = first; use < end; ++use) mean += choices_[use].weight * at_weights_[use];
    for (size_t use = first; use < end; ++use) {
      read_weights(model_.layers[layer_].router, choices_[use].expert, 0, row.size(), row.data());
      device_.team().kernels().add_scaled(at_inputs_[Role::gate_up][use], row.data(),
                                          choices_[use].weight * (at_weights_[use] - mean), row.size());
    }
  }
}

// Undoes the step from the residual to a branch's input.
void LayerGradient::back_through_branch_norm(Role role, RowsView gradient) {
  const cpu::Kernels& kernels = device_.team().kernels();
  const cpu::Norm norm = device_.norm_of(layer_, role == Role::qkv ? Branch::attention : Branch::ffn);
  const size_t per_token = shape_.uses_per_token(role);
  device_.team().run(device_.batch_tokens(), [&](size_t t, size_t /*thread*/) {
    float* sum = at_inputs_[role][t * per_token];
    for (size_t i = 1; i < per_token; ++i)
      kernels.add_scaled(sum, at_inputs_[role][t * per_token + i], 1, shape_.width);
    if (!model_.config.norms_after) back_through_norm(norm, records_[role].residual[t], sum);
    kernels.add_scaled(gradient[t], sum, 1, shape_.width);
  });
}

void LayerGradient::take_back(RowsView gradient, Visit visit) {
  for (; !order_.empty(); order_.pop_back()) {
    const Role role = order_.back();
    const bool opens_branch = role == Role::qkv || role == Role::gate_up;
    if (role == Role::qkv) {
      clear(at_outputs_, uses(role), shape_.outputs(role));
      back_through_attention(
          device_.team(), model_,
          {layer_, uses(role), device_.cache().sequence(0).has_long_rope(), records_[role].outputs, turned_},
          at_inputs_[Role::attention_out], at_outputs_);
    }
    if (role == Role::gate_up) back_through_activation();
    if (!opens_branch) back_through_sum(role, gradient);
    back_through_product(role);
    visit(role, {at_outputs_, uses(role), choices(role), sinks_});
    if (role == Role::gate_up && shape_.has_router) back_through_router();
    if (opens_branch) back_through_branch_norm(role, gradient);
  }
}

}  // namespace hotrow
