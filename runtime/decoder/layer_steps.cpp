#include "runtime/decoder/layer_steps.h"

#include <algorithm>

namespace hotrow {
namespace {

void run_step(const LayerSpec& spec, const Layer& weights, const LayerStep& step, LayerSteps& steps) {
  const ProductSpec& product = spec.products[step.product];
  const bool predicted = weights.uses_neurons_for(product);
  switch (step.kind) {
    case LayerStep::add_ngrams:
      return steps.add_ngrams(spec.index);
    case LayerStep::normalize:
      return steps.normalize(spec.index, product.branch());
    case LayerStep::route:
      return steps.route(spec.index);
    case LayerStep::mix:
      return steps.mix(spec.index);
    case LayerStep::activate:
      if (!predicted) steps.activate(product);
      return;
    case LayerStep::multiply:
      if (!predicted) return steps.multiply(product);
      if (product.ffn > 0) return;  // the two steps cover all the FFNs
      if (product.to == Port::neurons) return steps.predict_neurons(spec.index);
      return steps.add_neurons(spec.index);
  }
}

}  // namespace

void run_layers(const Model& model, LayerSteps& steps, size_t first, size_t end) {
  run_steps(model, steps, {first}, {end});
}

void run_steps(const Model& model, LayerSteps& steps, StepIndex first, StepIndex end) {
  for (size_t layer = first.layer; layer < end.layer + (end.step > 0 ? 1 : 0); ++layer) {
    const LayerSpec& spec = model.config.specs[layer];
    const size_t end_step = layer == end.layer ? end.step : spec.steps.size();
    for (size_t step = layer == first.layer ? first.step : 0; step < end_step; ++step)
      run_step(spec, model.layers[layer], spec.steps[step], steps);
  }
}

StepIndex first_stateless_step(const ModelConfig& config) {
  const size_t layers = config.first_stateless_layer();
  if (layers == 0 || config.specs[layers - 1].parallel_branches) return {layers};
  const LayerSpec& last = config.specs[layers - 1];
  const auto starts_ffn = [&](const LayerStep& step) {
    return step.kind == LayerStep::normalize && last.products[step.product].branch() == Branch::ffn;
  };
  return {layers - 1, static_cast<size_t>(std::ranges::find_if(last.steps, starts_ffn) - last.steps.begin())};
}

}  // namespace hotrow
