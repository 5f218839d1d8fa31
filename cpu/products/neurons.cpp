#include "cpu/products/neurons.h"

#include <cmath>

#include "cpu/products/dense.h"
#include "runtime/base/units.h"

namespace hotrow::cpu {
namespace {

// Keeps the neurons whose value passes. Returns how many.
template <class Passes>
size_t keep_if(uint32_t* neurons, float* values, size_t count, Passes passes) {
  size_t kept = 0;
  for (size_t i = 0; i < count; ++i) {
    neurons[kept] = neurons[i];
    values[kept] = values[i];
    kept += static_cast<size_t>(passes(values[i]));
  }
  return kept;
}

}  // namespace

NeuronProducts::NeuronProducts(Team& team, const Model& model)
    : team_(team), model_(model), parts_(team.threads(), model.config.width) {
  const size_t neurons = model.config.max_over_products(&ProductSpec::inputs), width = model.config.width;
  for (size_t thread = 0; thread < team.threads(); ++thread) {
    scratch_.push_back({Buffer<InputChunk>(divide_up(width, chunk_weights)), Buffer<uint32_t>(neurons + 1),
                        Buffer<float>(neurons), Buffer<float>(neurons)});
  }
}

void NeuronProducts::dot(const SourceMatrix::Part& part, const float* input, size_t count, Scratch& scratch,
                         float* out) const {
  const Kernels& kernels = team_.kernels();
  const uint32_t* neurons = scratch.neurons.data();
  if (is_float(part.weights.type)) {
    kernels.stored.dot_floats(stored_rows(part.weights, {neurons, count}), input, out);
  } else if (!model_.exact) {
    const InputChunk* chunks = scratch.input.data();
    kernels.stored.dot_blocks(stored_rows(part.weights, {neurons, count}), &chunks, &out, 1);
  } else {
    const MatrixUse use{input, out};
    for (size_t i = 0; i < count; ++i)
      multiply_in_float(kernels, output_range(part.weights, neurons[i], 1), {&use, 1}, i);
  }
  for (size_t i = 0; i < count && !part.bias.empty(); ++i) out[i] += part.bias[neurons[i]];
}

uint64_t NeuronProducts::add_listed(const NeuronFfn& ffn, const float* input, size_t count, Scratch& scratch,
                                    float* sums) const {
  const Kernels& kernels = team_.kernels();
  const std::vector<SourceMatrix::Part>& parts = ffn.gate_up.parts;
  uint32_t* neurons = scratch.neurons.data();
  float* values = scratch.first.data();
  if (!is_float(parts.front().weights.type) || !is_float(parts.back().weights.type)) {
    kernels.stored.quantize_input(input, model_.config.width, scratch.input.data());
  }
  dot(parts.front(), input, count, scratch, values);
  uint64_t bytes = count * parts.front().weights.row_bytes();
  count = keep_if(neurons, values, count, [](float sum) { return !(sum <= 0); });
  if (parts.size() > 1) {
    dot(parts.back(), input, count, scratch, scratch.up.data());
    bytes += count * parts.back().weights.row_bytes();
  }
  kernels.activate(model_.config.neuron, values, scratch.up.data(), count);
  count = keep_if(neurons, values, count, [](float value) { return value != 0; });
  std::fill_n(sums, model_.config.width, 0.F);
  kernels.stored.add_rows(stored_rows(ffn.down.weights, {neurons, count}), values, sums);
  return bytes + count * ffn.down.weights.row_bytes();
}

uint64_t NeuronProducts::multiply(const NeuronFfn& ffn, std::span<const NeuronUse> uses) {
  if (uses.empty()) return 0;
  const size_t parts = std::max<size_t>(1, team_.threads() / uses.size());
  std::atomic<uint64_t> bytes = 0;
  team_.run(uses.size() * parts, [&](size_t task, size_t thread) {
    const NeuronUse& use = uses[task / parts];
    const size_t part = task % parts;
    Scratch& scratch = scratch_[thread];
    uint32_t* list = scratch.neurons.data();
    size_t picked = 0;
    for (size_t i = 0; i < use.count; ++i) {
      list[picked] = static_cast<uint32_t>(use.first + i);
      picked += static_cast<size_t>(!(use.scores[i] < ffn.threshold));  // a NaN is picked, so that it is noticed
    }
    const size_t first = picked * part / parts, count = picked * (part + 1) / parts - first;
    if (first > 0) std::copy_n(list + first, count, list);
    const bool damaged =
        std::any_of(list, list + count, [&](uint32_t neuron) { return std::isnan(use.scores[neuron - use.first]); });
    float* sums = part == 0 ? use.sums : parts_[task];
    bytes += add_listed(ffn, use.input, count, scratch, sums);
    if (damaged) sums[0] = NAN;
  });
  for (size_t task = 0; task < uses.size() * parts; ++task) {
    if (task % parts != 0) team_.kernels().add_scaled(uses[task / parts].sums, parts_[task], 1, model_.config.width);
  }
  return bytes;
}

}  // namespace hotrow::cpu
