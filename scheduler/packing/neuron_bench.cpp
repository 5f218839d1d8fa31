#include "scheduler/packing/neuron_bench.h"

#include <algorithm>
#include <numeric>

#include "cpu/products/batched.h"
#include "cpu/products/dense.h"
#include "runtime/weights/row_codec.h"

namespace hotrow {
namespace {

constexpr size_t trial_stride = 4;  // in held-out tokens

Rows multiply_rows(cpu::Team& team, const SourceMatrix& matrix, RowsView inputs, size_t tokens) {
  Rows outputs(tokens, matrix.outputs());
  std::vector<MatrixUse> uses(tokens);
  for (size_t token = 0; token < tokens; ++token) uses[token] = {inputs[token], outputs[token]};
  cpu::multiply_source(team, matrix, uses);
  return outputs;
}

}  // namespace

FfnInputs::FfnInputs(cpu::Team& team, const NeuronTask& task, size_t stride)
    : team_(team), spec_(task.source.config.specs[task.layer]), inputs_(task.held_out.uses(), spec_.width) {
  const InputSamples& samples = task.held_out;
  for (size_t use = 0; use < samples.uses(); ++use) {
    const bool starts_text = samples.sinks[use] && (use == 0 || !samples.sinks[use - 1]);
    if (use % stride != 0 && !starts_text) continue;
    std::copy_n(&samples.inputs[use * spec_.width], spec_.width, inputs_[tokens()]);
    sinks_.push_back(samples.sinks[use]);
  }
  if (spec_.has_router()) route(task.source.layers[task.layer]);
  for (size_t ffn = 0; ffn < spec_.ffns.size(); ++ffn) {
    const ProductSpec& down = spec_.down(ffn);
    const size_t first = groups_.size();
    for (size_t expert = 0; expert < down.matrices; ++expert) groups_.push_back({.ffn = ffn, .expert = expert});
    for (size_t use = 0; use < tokens() * down.uses_per_token; ++use) {
      groups_[first + (down.routed ? choices_[use].expert : 0)].uses.push_back(use);
    }
  }
  std::erase_if(groups_, [](const Group& group) { return group.uses.empty(); });
}

void FfnInputs::route(const Layer& layer) {
  const RouterRule rule = spec_.router();
  const Rows logits =
      multiply_rows(team_, {{{"router", layer.router, layer.vectors[Vector::router_bias]}}}, inputs_, tokens());
  choices_.resize(tokens() * rule.used);
  std::vector<uint32_t> experts(rule.used);
  for (size_t token = 0; token < tokens(); ++token) {
    choose_experts(rule, logits[token], layer.vectors[Vector::selection_bias], experts.data());
    weight_experts(rule, logits[token], experts.data(), &choices_[token * rule.used]);
  }
}

std::vector<MatrixUse> FfnInputs::uses_of(const Group& group, RowsView outputs) const {
  std::vector<MatrixUse> uses;
  for (const size_t use : group.uses) {
    const size_t token = token_of(group, use);
    uses.push_back(
        {.input = inputs_[token], .output = outputs[use], .weight = weight_of(group.ffn, use), .sink = sinks_[token]});
  }
  return uses;
}

cpu::NeuronWork FfnInputs::work(size_t ffn, RowsView scores, RowsView sums) const {
  return {.layer = spec_, .ffn = ffn, .tokens = tokens(), .choices = choices_, .rows = {inputs_, scores, sums}};
}

std::vector<Rows> FfnInputs::multiply(FunctionRef<SourceMatrix::Part(const Group&)> part_of, RowsView inputs) const {
  std::vector<Rows> outputs;
  outputs.reserve(spec_.ffns.size());
  for (size_t ffn = 0; ffn < spec_.ffns.size(); ++ffn) {
    outputs.emplace_back(tokens() * spec_.down(ffn).uses_per_token, spec_.ffns[ffn].neurons);
  }
  for (const Group& group : groups_) {
    std::vector<MatrixUse> uses = uses_of(group, outputs[group.ffn]);
    for (size_t i = 0; i < uses.size(); ++i) uses[i].input = inputs[token_of(group, group.uses[i])];
    cpu::multiply_source(team_, {{part_of(group)}}, uses);
  }
  return outputs;
}

std::vector<Rows> FfnInputs::scores(const NeuronFfn& ffn) const {
  const auto expand_of = [&](const Group& group) {
    return ffn.expand.parts.front().range(spec_.first_neuron(group.ffn, group.expert), spec_.ffns[group.ffn].neurons);
  };
  return multiply(expand_of, multiply_rows(team_, ffn.reduce, inputs_, tokens()));
}

NeuronBench::NeuronBench(cpu::Team& team, const NeuronTask& task)
    : team_(team),
      task_(task),
      spec_(task.source.config.specs[task.layer]),
      inputs_(team, task, trial_stride),
      neurons_(team, task.packed) {
  expected_ = run_products([&](const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) {
    cpu::multiply_source(team, std::get<SourceMatrix>(task.source.matrices(product)[expert]), uses);
  });
  for (size_t token = 0; token < tokens(); ++token) {
    energies_.push_back(std::inner_product(expected_[token], expected_[token] + spec_.width, expected_[token], 1e-20F));
  }
  typical_energy_ = median(energies_);
}

NeuronBench::Outcome NeuronBench::run_packed() const {
  const ModelConfig& config = task_.packed.config;
  cpu::BatchedProducts products(team_, {.inputs = config.max_over_products(&ProductSpec::inputs),
                                        .length = padded_length(config.max_over_products(&ProductSpec::outputs)),
                                        .products = 1,
                                        .tokens = tokens(),
                                        .uses_per_token = 1});
  uint64_t bytes = 0;
  const Rows outputs = run_products([&](const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) {
    const cpu::Product work{&task_.packed.matrices(product)[expert], uses};
    bytes += products.multiply({&work, 1}, task_.packed.packing->lambda, false);
  });
  return {error_of(outputs), static_cast<double>(bytes) / static_cast<double>(tokens())};
}

NeuronBench::Outcome NeuronBench::run_neurons(const NeuronFfn& ffn, const std::vector<Rows>& scores) {
  const Rows outputs(tokens(), spec_.width), sums(tokens() * spec_.router().used, spec_.width);
  uint64_t bytes = 0;
  for (size_t index = 0; index < spec_.ffns.size(); ++index) {
    const cpu::NeuronWork work = inputs_.work(index, scores[index], sums);
    std::vector<cpu::NeuronUse> uses(work.uses());
    for (size_t use = 0; use < uses.size(); ++use) uses[use] = work.use(use);
    bytes += neurons_.multiply(ffn, uses);
    add_uses(index, sums, outputs);
  }
  for (size_t token = 0; token < tokens(); ++token) {
    team_.kernels().add_scaled(outputs[token], ffn.down.bias.data(), 1, ffn.down.bias.size());
  }
  return {error_of(outputs), static_cast<double>(bytes) / static_cast<double>(tokens()) + ffn.predictor_reads()};
}

Rows NeuronBench::run_products(Multiply multiply) const {
  Rows outputs(tokens(), spec_.width);
  for (size_t ffn = 0; ffn < spec_.ffns.size(); ++ffn) {
    const size_t count = tokens() * spec_.down(ffn).uses_per_token, neurons = spec_.ffns[ffn].neurons;
    const Rows hidden(count, spec_.gate_up(ffn).outputs), sums(count, spec_.width);
    for (const FfnInputs::Group& group : inputs_.groups()) {
      if (group.ffn != ffn) continue;
      std::vector<MatrixUse> uses = inputs_.uses_of(group, hidden);
      multiply(spec_.gate_up(ffn), group.expert, uses);
      for (size_t i = 0; i < uses.size(); ++i) {
        team_.kernels().activate(task_.source.config.neuron, uses[i].output, uses[i].output + neurons, neurons);
        uses[i].input = uses[i].output;
        uses[i].output = sums[group.uses[i]];
      }
      multiply(spec_.down(ffn), group.expert, uses);
    }
    add_uses(ffn, sums, outputs);
  }
  return outputs;
}

void NeuronBench::add_uses(size_t ffn, RowsView sums, RowsView outputs) const {
  const size_t per_token = spec_.down(ffn).uses_per_token;
  for (size_t use = 0; use < tokens() * per_token; ++use) {
    team_.kernels().add_scaled(outputs[use / per_token], sums[use], inputs_.weight_of(ffn, use), spec_.width);
  }
}

// Squared, and relative to each token's own output, so that a sink's huge one does not drown the rest.
double NeuronBench::error_of(RowsView outputs) const {
  double total = 0;
  for (size_t token = 0; token < tokens(); ++token) {
    const float error = std::inner_product(outputs[token], outputs[token] + spec_.width, expected_[token], 0.F,
                                           std::plus<>(), [](float a, float b) { return (a - b) * (a - b); });
    total += error / std::max(energies_[token], typical_energy_);
  }
  return total;
}

}  // namespace hotrow
