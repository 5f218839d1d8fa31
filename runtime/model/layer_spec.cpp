#include "runtime/model/layer_spec.h"

#include <algorithm>

#include "runtime/model/tensors.h"

namespace hotrow {
namespace {

void add_product(LayerSpec& layer, const MatrixTensor& tensor, size_t ffn = 0) {
  ProductSpec product{.tensor = &tensor,
                      .name = tensor.name,
                      .layer = layer.index,
                      .index = layer.products.size(),
                      .from = tensor.from,
                      .to = tensor.to,
                      .ffn = ffn,
                      .inputs = size_of(tensor.inputs, layer, ffn)};
  for (const Dim part : tensor.outputs) {
    product.parts.push_back(size_of(part, layer, ffn));
    product.outputs += product.parts.back();
  }
  if (const std::optional<RouterRule>& router = layer.ffns[ffn].router; router && product.branch() == Branch::ffn) {
    product.routed = true;
    product.matrices = router->experts;
    product.uses_per_token = router->used;
  }
  layer.products.push_back(product);
}

void add_mixer_products(LayerSpec& layer, const AttentionSpec& attention) {
  add_product(layer, attention.has_output_gate ? tensor_registry().gated_qkv : tensor_registry().qkv);
  add_product(layer, tensor_registry().attention_out);
}

void add_mixer_products(LayerSpec& layer, const DeltaNetSpec& /*delta_net*/) {
  add_product(layer, tensor_registry().delta_in);
  add_product(layer, tensor_registry().delta_out);
}

void add_ffn_products(LayerSpec& layer, size_t ffn) {
  const TensorRegistry& registry = tensor_registry();
  const FfnTensors& first = layer.has_router() ? registry.experts : registry.dense_ffn;
  const FfnTensors& tensors = ffn == 0 ? first : registry.shared_expert;
  add_product(layer, tensors.gate_up, ffn);
  add_product(layer, tensors.down, ffn);
}

// Products that read one state of the residual all run before any that adds to it. So a device need not keep a
// normalised copy, and the GPU applies the norm as it reads.
std::vector<LayerStep> order_steps(const LayerSpec& layer) {
  std::vector<LayerStep> steps;
  const auto add = [&](LayerStep::Kind kind, const ProductSpec& product) { steps.push_back({kind, product.index}); };
  add(LayerStep::normalize, layer.mixer_input());
  add(LayerStep::multiply, layer.mixer_input());
  add(LayerStep::mix, layer.mixer_input());
  if (!layer.parallel_branches) add(LayerStep::multiply, layer.mixer_output());
  add(LayerStep::normalize, layer.gate_up());
  if (layer.has_router()) add(LayerStep::route, layer.gate_up());
  for (size_t ffn = 0; ffn < layer.ffns.size(); ++ffn) {
    add(LayerStep::multiply, layer.gate_up(ffn));
    add(LayerStep::activate, layer.gate_up(ffn));
  }
  for (size_t ffn = 0; ffn < layer.ffns.size(); ++ffn) add(LayerStep::multiply, layer.down(ffn));
  if (layer.parallel_branches) add(LayerStep::multiply, layer.mixer_output());
  return steps;
}

}  // namespace

void LayerSpec::complete() {
  products.clear();
  std::visit([&](const auto& kind) { add_mixer_products(*this, kind); }, mixer);
  for (size_t ffn = 0; ffn < ffns.size(); ++ffn) add_ffn_products(*this, ffn);
  steps = order_steps(*this);
}

bool LayerSpec::sees_layer_input(const ProductSpec& product) const {
  const auto own = std::ranges::find(steps, LayerStep{LayerStep::multiply, product.index});
  return std::none_of(steps.begin(), own,
                      [&](const LayerStep& step) { return products[step.product].to == Port::residual; });
}

const ProductSpec* LayerSpec::directly_after(const ProductSpec& product) const {
  const auto own = std::ranges::find(steps, LayerStep{LayerStep::multiply, product.index});
  const auto next = std::find_if(own + 1, steps.end(), [](const LayerStep& step) {
    return step.kind == LayerStep::multiply || step.kind == LayerStep::mix;
  });
  return next != steps.end() && next->kind == LayerStep::multiply ? &products[next->product] : nullptr;
}

}  // namespace hotrow
