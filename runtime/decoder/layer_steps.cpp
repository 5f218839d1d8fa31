#include "runtime/decoder/layer_steps.h"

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
  for (size_t layer = first; layer < end; ++layer) {
    const LayerSpec& spec = model.config.specs[layer];
    for (const LayerStep& step : spec.steps) run_step(spec, model.layers[layer], step, steps);
  }
}

}  // namespace hotrow
