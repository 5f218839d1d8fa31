#include "scheduler/packing/gradient/layer_gradient.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/products/dense.h"
#include "scheduler/packing/gradient/convolution_gradient.h"
#include "scheduler/packing/gradient/delta_net_gradient.h"
#include "scheduler/packing/gradient/latent_gradient.h"
#include "scheduler/packing/gradient/mamba_gradient.h"

namespace hotrow {
namespace {

void clear(RowsView rows, size_t count, size_t width) {
  for (size_t row = 0; row < count; ++row) std::fill_n(rows[row], width, 0.F);
}

}  // namespace

LayerGradient::LayerGradient(cpu::Device& device, size_t layer, ProductObserver& inputs)
    : device_(device),
      model_(device.model()),
      spec_(model_.config.specs[layer]),
      inputs_(inputs),
      router_inputs_(device.max_batch(), spec_.width),
      at_weights_(device.max_batch() * spec_.router().used),
      at_shared_logits_(device.max_batch()) {
  size_t most_outputs = spec_.mixer_input_floats();
  for (const ProductSpec& product : spec_.products) {
    const size_t most_uses = device.max_batch() * product.uses_per_token;
    // With room for a per-layer embedding.
    const size_t outputs = product.outputs * (product.to == Port::neurons && spec_.takes_embedding(product) ? 2 : 1);
    records_.push_back({.residual = {device.max_batch(), spec_.residual_floats()}, .outputs = {most_uses, outputs}});
    at_inputs_.emplace_back(most_uses, product.from == Port::residual ? spec_.width : product.inputs);
    most_outputs = std::max(most_outputs, product.outputs);
  }
  at_outputs_ = Rows(at_weights_.size(), most_outputs);
  if (spec_.has_streams()) streams_.emplace(device.team(), model_, device.max_batch());
}

void LayerGradient::observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) {
  inputs_.observe(product, expert, uses);
}

void LayerGradient::observe_outputs(const ProductSpec& product, const Handover& handover) {
  order_.push_back(&product);
  const Record& record = records_[product];
  for (size_t t = 0; t < device_.batch_tokens(); ++t) {
    std::ranges::copy(device_.residual(t), record.residual[t]);
  }
  for (size_t use = 0; use < uses(product); ++use) {
    std::copy_n(handover.sums[use], product.outputs, record.outputs[use]);
  }
  if (product.from == Port::neurons && spec_.takes_embedding(product)) {
    const RowsView embeddings = RowsView(records_[spec_.gate_up(product.ffn)].outputs).from_column(product.inputs);
    for (size_t t = 0; t < uses(product); ++t)
      std::copy_n(handover.inputs[t] + product.inputs, product.inputs, embeddings[t]);
  }
  sinks_ = handover.sinks;
  if (product.to == Port::mixer) prepared_ = handover.sums;
  if (product.from == Port::mixer) mixed_ = handover.inputs;
  if (!product.routed || product.from != Port::residual) return;
  choices_.assign(handover.choices.begin(), handover.choices.begin() + uses(product));
  for (size_t t = 0; t < device_.batch_tokens(); ++t) {
    if (spec_.in_latent_space(product)) {
      device_.team().kernels().normalize(record.residual[t], device_.norm_of(spec_.index, Branch::ffn),
                                         router_inputs_[t]);
    } else {
      std::copy_n(handover.inputs[t], spec_.width, router_inputs_[t]);
    }
  }
}

std::span<const ExpertChoice> LayerGradient::choices(const ProductSpec& product) const {
  return std::span(choices_).first(product.routed ? choices_.size() : 0);
}

// Undoes the adding of a branch to the residual.
void LayerGradient::back_through_sum(const ProductSpec& product, RowsView gradient) {
  const cpu::Kernels& kernels = device_.team().kernels();
  const ModelConfig& config = model_.config;
  const Record& record = records_[product];

  const std::vector<float>& norm = model_.layers[spec_.index].vectors[spec_.output_norm(product)];
  const size_t per_token = product.uses_per_token, width = spec_.width;
  const std::vector<float>& shared_gate = model_.layers[spec_.index].vectors[Vector::shared_gate];
  const bool has_gate = spec_.ffn_of(product).has_output_gate;
  device_.team().run(device_.batch_tokens(), [&](size_t t, size_t /*thread*/) {
    const float shared_weight = has_gate ? weight_shared_expert(shared_gate, router_inputs_[t]) : 1;
    const auto weight = [&](size_t use) { return product.routed ? choices_[use].weight : shared_weight; };
    for (size_t use = t * per_token; use < (t + 1) * per_token; ++use) {
      float* added = at_outputs_[use];
      std::copy_n(record.outputs[use], width, added);
      if (!norm.empty()) kernels.normalize(added, device_.norm_of(norm, {}), added);
      kernels.add_scaled(record.residual[t], added, weight(use) * config.residual_scale, width);
    }
    if (config.norms_after) {
      back_through_norm(device_.norm_of(spec_.index, product.branch()), record.residual[t], gradient[t]);
    }
    for (size_t use = t * per_token; use < (t + 1) * per_token; ++use) {
      float* out = at_outputs_[use];
      const auto at_weight = [&] {
        return config.residual_scale * std::inner_product(out, out + width, gradient[t], 0.F);
      };
      if (product.routed) at_weights_[use] = at_weight();
      if (has_gate) at_shared_logits_[t] = at_weight() * shared_weight * (1 - shared_weight);
      std::fill_n(out, width, 0.F);
      kernels.add_scaled(out, gradient[t], weight(use) * config.residual_scale, width);
      if (!norm.empty()) back_through_norm(device_.norm_of(norm, {}), record.outputs[use], out);
    }
  });
}

// In place of back_through_sum(), for the experts and the shared expert of a layer with expert norms.
void LayerGradient::back_through_expert_norms(const ProductSpec& down, RowsView gradient) {
  const cpu::Kernels& kernels = device_.team().kernels();
  const auto norm = [&](Vector weight) { return device_.norm_of(spec_.index, weight); };
  const RowsView experts = records_[spec_.down(0)].outputs, shared = records_[spec_.down(1)].outputs;
  const size_t used = spec_.router().used, width = spec_.width;
  const Rows scratch(3 * device_.team().threads(), width);
  device_.team().run(device_.batch_tokens(), [&](size_t t, size_t thread) {
    float *sum = scratch[3 * thread], *both = scratch[3 * thread + 1], *at_sum = scratch[3 * thread + 2];
    std::fill_n(sum, width, 0.F);
    for (size_t use = t * used; use < (t + 1) * used; ++use)
      kernels.add_scaled(sum, experts[use], choices_[use].weight, width);
    kernels.normalize(sum, norm(Vector::experts_out_norm), both);
    kernels.normalize(shared[t], norm(Vector::shared_out_norm), at_sum);
    kernels.add_scaled(both, at_sum, 1, width);

    std::copy_n(gradient[t], width, at_sum);
    back_through_norm(norm(Vector::ffn_out_norm), both, at_sum);
    if (!down.routed) {
      back_through_norm(norm(Vector::shared_out_norm), shared[t], at_sum);
      std::copy_n(at_sum, width, at_outputs_[t]);
      return;
    }
    back_through_norm(norm(Vector::experts_out_norm), sum, at_sum);
    back_through_expert_sum(t, at_sum);
  });
}

// From the weighted sum of a token's experts to their outputs and their weights.
void LayerGradient::back_through_expert_sum(size_t token, const float* at_sum) {
  const ProductSpec& down = spec_.down();
  for (size_t use = token * down.uses_per_token; use < (token + 1) * down.uses_per_token; ++use) {
    at_weights_[use] = std::inner_product(at_sum, at_sum + down.outputs, records_[down].outputs[use], 0.F);
    std::fill_n(at_outputs_[use], down.outputs, 0.F);
    device_.team().kernels().add_scaled(at_outputs_[use], at_sum, choices_[use].weight, down.outputs);
  }
}

// In place of back_through_sum(), for experts in a latent space.
void LayerGradient::back_through_latent_up(RowsView gradient) {
  const size_t tokens = device_.batch_tokens();
  const Rows at_sums(tokens, spec_.expert_latent_size());
  cpu::add_transposed_product(device_.team(), model_.layers[spec_.index].expert_latents.up, gradient, tokens, at_sums);
  device_.team().run(tokens, [&](size_t t, size_t /*thread*/) { back_through_expert_sum(t, at_sums[t]); });
}

// Takes the gradients at the experts' inputs out of their latent space. A token's first use gets their sum.
void LayerGradient::back_through_latent_down() {
  const ProductSpec& gate_up = spec_.gate_up();
  const size_t tokens = device_.batch_tokens(), used = gate_up.uses_per_token;
  const RowsView at_inputs = at_inputs_[gate_up];
  const Rows at_latents(tokens, gate_up.inputs);
  for (size_t use = 0; use < uses(gate_up); ++use) {
    device_.team().kernels().add_scaled(at_latents[use / used], at_inputs[use], 1, gate_up.inputs);
  }
  clear(at_inputs, uses(gate_up), spec_.width);
  cpu::add_transposed_product(device_.team(), model_.layers[spec_.index].expert_latents.down, at_latents, tokens,
                              {at_inputs[0], used * at_inputs.stride});
}

void LayerGradient::back_through_mixer(RowsView at_shared) {
  const ProductSpec& qkv = spec_.mixer_input();
  clear(at_outputs_, uses(qkv), spec_.mixer_input_floats());
  const MixerRecord record{.layer = spec_.index,
                           .tokens = uses(qkv),
                           .long_rope = device_.cache().sequence(0).has_long_rope(),
                           .projected = records_[qkv].outputs,
                           .prepared = prepared_,
                           .at_shared = at_shared};
  std::visit([&](const auto& mixer) { back_through_mixer(mixer, record); }, spec_.mixer);
}

void LayerGradient::back_through_mixer(const DeltaNetSpec& /*delta_net*/, const MixerRecord& record) {
  back_through_delta_net(device_.team(), model_, record, at_inputs_[spec_.mixer_output()], at_outputs_);
}

void LayerGradient::back_through_mixer(const LatentAttentionSpec& /*latent*/, const MixerRecord& record) {
  back_through_latent_attention(device_.team(), model_, record, at_inputs_[spec_.mixer_output()], at_outputs_);
}

void LayerGradient::back_through_mixer(const MambaSpec& /*mamba*/, const MixerRecord& record) {
  back_through_mamba(device_.team(), model_, record, at_inputs_[spec_.mixer_output()], at_outputs_);
}

void LayerGradient::back_through_mixer(const ShortConvolutionSpec& /*convolution*/, const MixerRecord& record) {
  back_through_short_convolution(device_.team(), model_, record, at_inputs_[spec_.mixer_output()], at_outputs_);
}

void LayerGradient::back_through_mixer(const AttentionSpec& attention, const MixerRecord& record) {
  if (attention.has_output_gate) {
    back_through_output_gate(attention, record, mixed_, at_inputs_[spec_.mixer_output()], at_outputs_);
  }
  back_through_attention(device_.team(), model_, record, at_inputs_[spec_.mixer_output()], at_outputs_);
}

// By central differences, which serve every activation.
void LayerGradient::back_through_activation(const ProductSpec& gate_up) {
  constexpr float step = 1.F / 256;
  const size_t neurons = spec_.ffns[gate_up.ffn].neurons;
  const size_t sums = spec_.takes_embedding(gate_up) ? 2 * neurons : gate_up.outputs;
  const Rows scratch(2 * device_.team().threads(), sums);
  device_.team().run(uses(gate_up), [&](size_t use, size_t thread) {
    for (size_t first = 0; first < gate_up.outputs; first += neurons) {
      float *above = scratch[2 * thread], *below = scratch[2 * thread + 1];
      for (float* moved : {above, below}) {
        std::copy_n(records_[gate_up].outputs[use], sums, moved);
        const float change = moved == above ? step : -step;
#pragma omp simd
        for (size_t n = first; n < first + neurons; ++n) moved[n] += change;
        device_.team().kernels().activate(model_.config.neuron, moved, moved + neurons, neurons);
      }
      const float* given = at_inputs_[spec_.down(gate_up.ffn)][use];
      float* out = at_outputs_[use] + first;
#pragma omp simd
      for (size_t n = 0; n < neurons; ++n) out[n] = given[n] * (above[n] - below[n]) / (2 * step);
    }
  });
}

void LayerGradient::back_through_product(const ProductSpec& product) {
  const size_t inputs = product.inputs, outputs = product.outputs;
  const auto add = [&](size_t expert, RowsView rows, size_t count, RowsView sums) {
    clear(sums, count, inputs);
    for (const SourceMatrix::Part& part : std::get<SourceMatrix>(model_.matrices(product)[expert]).parts) {
      cpu::add_transposed_product(device_.team(), part.weights, rows, count, sums);
      rows = rows.from_column(part.weights.outputs);
    }
  };
  if (!product.routed) return add(0, at_outputs_, uses(product), at_inputs_[product]);
  const Rows rows(device_.batch_tokens(), outputs), sums(device_.batch_tokens(), inputs);
  for (size_t expert = 0; expert < product.matrices; ++expert) {
    std::vector<size_t> users;
    for (size_t use = 0; use < choices_.size(); ++use) {
      if (choices_[use].expert == expert) users.push_back(use);
    }
    if (users.empty()) continue;
    for (size_t i = 0; i < users.size(); ++i) std::copy_n(at_outputs_[users[i]], outputs, rows[i]);
    add(expert, rows, users.size(), sums);
    for (size_t i = 0; i < users.size(); ++i) std::copy_n(sums[i], inputs, at_inputs_[product][users[i]]);
  }
}

// Leaves out the experts that were not chosen, whose logits count only in a softmax that is not renormalised.
void LayerGradient::back_through_router(const ProductSpec& gate_up, RowsView gradient) {
  const RouterRule rule = spec_.router();
  const bool sigmoid = rule.score == RouterRule::sigmoid;
  const std::vector<float>& shared_gate = model_.layers[spec_.index].vectors[Vector::shared_gate];
  const std::vector<float>& expert_scales = model_.layers[spec_.index].vectors[Vector::expert_scale];
  const cpu::Kernels& kernels = device_.team().kernels();
  std::vector<float> row(spec_.width), at_own_input(spec_.width);
  for (size_t token = 0; token < device_.batch_tokens(); ++token) {
    const size_t first = token * rule.used, end = first + rule.used;
    kernels.add_scaled(at_inputs_[gate_up][first], shared_gate.data(), at_shared_logits_[token], shared_gate.size());
    float through_total = 0;  // a higher score lowers every weight, if they are divided by the scores' sum
    if (rule.renormalizes || !sigmoid) {
      for (size_t use = first; use < end; ++use) through_total += choices_[use].weight / rule.scale * at_weights_[use];
    }
    for (size_t use = first; use < end; ++use) {
      read_weights(model_.layers[spec_.index].router, choices_[use].expert, 0, row.size(), row.data());
      const float weight = choices_[use].weight;
      const float unscaled =
          expert_scales.empty() || weight == 0 ? weight : weight / expert_scales[choices_[use].expert];
      float at_logit = weight * at_weights_[use] - unscaled * through_total;
      if (sigmoid)
        at_logit *= 1 - RouterRule::logistic(std::inner_product(row.begin(), row.end(), router_inputs_[token], 0.F));
      float* at_input = spec_.has_expert_norms ? at_own_input.data() : at_inputs_[gate_up][use];
      kernels.add_scaled(at_input, row.data(), at_logit, row.size());
    }
    if (!spec_.has_expert_norms) continue;
    back_through_norm(device_.norm_of(spec_.index, Vector::router_norm), records_[gate_up].residual[token],
                      at_own_input.data());
    kernels.add_scaled(gradient[token], at_own_input.data(), 1, spec_.width);
    std::ranges::fill(at_own_input, 0.F);
  }
}

// Undoes the step from the residual to a branch's input.
void LayerGradient::back_through_branch_norm(const ProductSpec& product, RowsView gradient) {
  const cpu::Kernels& kernels = device_.team().kernels();
  const auto& vectors = model_.layers[spec_.index].vectors;
  const cpu::Norm norm =
      device_.norm_of(vectors[spec_.input_norm(product)], vectors[norms_of(product.branch()).input_bias]);
  const bool has_norm = !model_.config.norms_after && !spec_.takes_embedding(product) && !spec_.has_streams();
  const size_t per_token = product.uses_per_token;
  device_.team().run(device_.batch_tokens(), [&](size_t t, size_t /*thread*/) {
    float* sum = at_inputs_[product][t * per_token];
    for (size_t i = 1; i < per_token; ++i)
      kernels.add_scaled(sum, at_inputs_[product][t * per_token + i], 1, spec_.width);
    if (has_norm) back_through_norm(norm, records_[product].residual[t], sum);
    kernels.add_scaled(gradient[t], sum, 1, spec_.width);
  });
}

// `at_output` is the gradient where its branch adds to the residual, and it adds to `at_input` where that reads it.
void LayerGradient::take_back(const ProductSpec& product, RowsView at_output, RowsView at_input, Visit visit,
                              RowsView at_shared) {
  if (product.to == Port::mixer) back_through_mixer(at_shared);
  if (product.to == Port::neurons) back_through_activation(product);
  if (product.to == Port::residual && spec_.has_expert_norms && (product.routed || spec_.joins_experts(product))) {
    back_through_expert_norms(product, at_output);
  } else if (product.to == Port::residual && spec_.in_latent_space(product)) {
    back_through_latent_up(at_output);
  } else if (product.to == Port::residual) {
    back_through_sum(product, at_output);
  }
  back_through_product(product);
  visit(product, {.rows = at_outputs_, .uses = uses(product), .choices = choices(product), .sinks = sinks_});
  if (product.from != Port::residual) return;
  if (spec_.in_latent_space(product)) back_through_latent_down();
  if (product.routed) back_through_router(product, at_input);
  back_through_branch_norm(product, at_input);
}

// The last of the branches that are left, in a layer with streams.
void LayerGradient::take_back_branch(RowsView gradient, Visit visit, RowsView at_shared) {
  StreamGradient& streams = streams_.value();
  const Branch branch = order_.back()->branch();
  const size_t tokens = device_.batch_tokens();
  const RowsView before = records_[branch == Branch::ffn ? spec_.gate_up() : spec_.mixer_input()].residual;
  const RowsView at_output = streams.enter_branch(spec_.index, branch, before, tokens, gradient);
  for (; !order_.empty() && order_.back()->branch() == branch; order_.pop_back()) {
    const ProductSpec& product = *order_.back();
    const bool adds = product.to == Port::residual;
    if (adds) clear(records_[product].residual, tokens, spec_.width);  // so that it becomes what the product adds
    take_back(product, at_output, streams.at_input(), visit, at_shared);
    if (adds) streams.add_output(records_[product].residual, gradient);
  }
  streams.leave(gradient);
}

// It leaves out how the streams gate their n-grams, which only earlier layers would feel.
void LayerGradient::take_back(RowsView gradient, Visit visit, RowsView at_shared) {
  if (spec_.has_output_scale) {
    const float scale = model_.layers[spec_.index].vectors[Vector::output_scale].front();
    for (size_t t = 0; t < device_.batch_tokens(); ++t) {
      for (float& value : std::span(gradient[t], spec_.width)) value *= scale;
    }
  }
  while (streams_ && !order_.empty()) take_back_branch(gradient, visit, at_shared);
  for (; !order_.empty(); order_.pop_back()) take_back(*order_.back(), gradient, gradient, visit, at_shared);
}

}  // namespace hotrow
