#include "runtime/model/layer_spec.h"

#include <algorithm>

#include "runtime/model/tensors.h"

namespace hotrow {
namespace {

const LatentAttentionSpec no_attention;
const FfnSpec no_ffn;
const ProductSpec no_product;

template <class Mixer>
concept Recurrent = requires(const Mixer& mixer) {
  mixer.state_floats();
};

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
  if (const std::optional<RouterRule>& router = layer.ffn_of(product).router; router) {
    product.routed = true;
    product.matrices = router->experts;
    product.uses_per_token = router->used;
  }
  layer.products.push_back(product);
}

void add_mixer_products(LayerSpec& layer, const AttentionSpec& attention) {
  const MatrixTensor& gated = attention.indexer.heads > 0 ? tensor_registry().indexed_qkv : tensor_registry().gated_qkv;
  add_product(layer, attention.has_output_gate ? gated : tensor_registry().qkv);
  add_product(layer, tensor_registry().attention_out);
}

void add_mixer_products(LayerSpec& layer, const LatentAttentionSpec& /*latent*/) {
  add_product(layer, tensor_registry().latent_in);
  add_product(layer, tensor_registry().attention_out);
}

void add_mixer_products(LayerSpec& layer, const DeltaNetSpec& /*delta_net*/) {
  add_product(layer, tensor_registry().delta_in);
  add_product(layer, tensor_registry().delta_out);
}

void add_mixer_products(LayerSpec& layer, const MambaSpec& /*mamba*/) {
  add_product(layer, tensor_registry().mamba_in);
  add_product(layer, tensor_registry().mamba_out);
}

void add_mixer_products(LayerSpec& layer, const ShortConvolutionSpec& /*convolution*/) {
  add_product(layer, tensor_registry().convolution_in);
  add_product(layer, tensor_registry().convolution_out);
}

void add_mixer_products(LayerSpec& /*layer*/, const NoMixer& /*none*/) {}

void add_ffn_products(LayerSpec& layer, size_t ffn) {
  const TensorRegistry& registry = tensor_registry();
  const FfnTensors& first = layer.has_router() ? registry.experts : registry.dense_ffn;
  const FfnTensors& later = layer.ffns[ffn].takes_embedding ? registry.embedding_ffn : registry.shared_expert;
  const FfnTensors& tensors = ffn == 0 ? first : later;
  add_product(layer, tensors.gate_up, ffn);
  add_product(layer, tensors.down, ffn);
}

// Products that read one state of the residual all run before any that adds to it. So a device need not keep a
// normalised copy, and the GPU applies the norm as it reads.
std::vector<LayerStep> order_steps(const LayerSpec& layer) {
  std::vector<LayerStep> steps;
  const auto add = [&](LayerStep::Kind kind, const ProductSpec& product) { steps.push_back({kind, product.index}); };
  if (layer.has_ngrams()) add(LayerStep::add_ngrams, layer.products.front());
  if (layer.has_mixer()) {
    add(LayerStep::normalize, layer.mixer_input());
    add(LayerStep::multiply, layer.mixer_input());
    add(LayerStep::mix, layer.mixer_input());
    if (!layer.parallel_branches) add(LayerStep::multiply, layer.mixer_output());
  }
  if (!layer.ffns.empty()) add(LayerStep::normalize, layer.gate_up());
  if (layer.has_router()) add(LayerStep::route, layer.gate_up());
  const auto add_ffns = [&](size_t first, size_t end) {
    for (size_t ffn = first; ffn < end; ++ffn) {
      add(LayerStep::multiply, layer.gate_up(ffn));
      add(LayerStep::activate, layer.gate_up(ffn));
    }
    for (size_t ffn = first; ffn < end; ++ffn) add(LayerStep::multiply, layer.down(ffn));
  };
  const size_t together = std::ranges::count(layer.ffns, false, &FfnSpec::takes_embedding);
  add_ffns(0, together);
  add_ffns(together, layer.ffns.size());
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

std::string_view LayerSpec::mixer_name() const {
  constexpr std::string_view names[] = {"attention", "attention", "delta net", "mamba", "convolution", ""};
  static_assert(std::size(names) == std::variant_size_v<MixerSpec>);
  return names[mixer.index()];
}

size_t LayerSpec::state_floats() const {
  const auto floats = []<class Mixer>(const Mixer& kind) -> size_t {
    if constexpr (Recurrent<Mixer>) return kind.state_floats();
    return 0;
  };
  return std::visit(floats, mixer);
}

ConvolutionSpec LayerSpec::convolution() const {
  const auto of_mixer = []<class Mixer>(const Mixer& kind) -> ConvolutionSpec {
    if constexpr (Recurrent<Mixer>) return kind.convolution();
    return {};
  };
  return std::visit(of_mixer, mixer);
}

const AttentionSpec& LayerSpec::attention() const {
  return std::holds_alternative<AttentionSpec>(mixer) ? std::get<AttentionSpec>(mixer) : latent_attention().cached;
}

const LatentAttentionSpec& LayerSpec::latent_attention() const {
  return has_latents() ? std::get<LatentAttentionSpec>(mixer) : no_attention;
}

const ProductSpec& LayerSpec::mixer_input() const { return has_mixer() ? products.front() : no_product; }

const ProductSpec& LayerSpec::mixer_output() const {
  return has_mixer() ? products[products.size() - 2 * ffns.size() - 1] : no_product;
}

std::span<const ProductSpec> LayerSpec::ffn_products(size_t ffn) const {
  if (ffn >= ffns.size()) return {};
  return std::span(products).last(2 * (ffns.size() - ffn)).first(2);
}

const ProductSpec& LayerSpec::gate_up(size_t ffn) const {
  return ffn < ffns.size() ? ffn_products(ffn).front() : no_product;
}

const ProductSpec& LayerSpec::down(size_t ffn) const {
  return ffn < ffns.size() ? ffn_products(ffn).back() : no_product;
}

const FfnSpec& LayerSpec::ffn_of(const ProductSpec& product) const {
  return product.branch() == Branch::ffn ? ffns[product.ffn] : no_ffn;
}

Vector LayerSpec::input_norm(const ProductSpec& product) const {
  return has_expert_norms && product.routed ? Vector::experts_norm : norms_of(product.branch()).input;
}

Vector LayerSpec::output_norm(const ProductSpec& product) const {
  return takes_embedding(product) ? Vector::embedding_out_norm : norms_of(product.branch()).output;
}

size_t LayerSpec::first_neuron(size_t ffn, size_t expert) const {
  size_t first = expert * down(ffn).inputs;
  for (size_t earlier = 0; earlier < ffn; ++earlier) first += down(earlier).matrices * down(earlier).inputs;
  return first;
}

float LayerSpec::active_neuron_share() const {
  size_t active = 0;
  for (size_t ffn = 0; ffn < ffns.size(); ++ffn) active += down(ffn).uses_per_token * down(ffn).inputs;
  return static_cast<float>(active) / static_cast<float>(all_neurons());
}

size_t LayerSpec::mixer_input_floats() const { return std::max(mixer_input().outputs, attention().first_gate()); }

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
