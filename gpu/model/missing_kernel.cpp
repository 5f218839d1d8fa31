// What the kernels cannot run.
#include <fmt/core.h>

#include <algorithm>

#include "gpu/kernels/delta_net.h"
#include "gpu/model/launcher.h"
#include "gpu/prefill/joined_parts.h"
#include "runtime/weights/codes.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {
namespace {

std::string no_kernels_for(std::string_view mechanism) {
  return fmt::format("there are no GPU kernels for {}", mechanism);
}

std::optional<std::string> missing_mixer(const AttentionSpec& attention) {
  if (attention.head_size > max_head_size)
    return no_kernels_for(fmt::format("attention heads of {}", attention.head_size));
  if (attention.has_value_norm) return no_kernels_for("a norm on attention's values");
  if (attention.values_from_keys) return no_kernels_for("values that come from the keys");
  if (attention.cache_source) return no_kernels_for("layers that share a KV cache");
  return std::nullopt;
}

std::optional<std::string> missing_mixer(const LatentAttentionSpec& /*latent*/) {
  return no_kernels_for("latent attention");
}

std::optional<std::string> missing_mixer(const MambaSpec& /*mamba*/) { return no_kernels_for("Mamba-2"); }

std::optional<std::string> missing_mixer(const ShortConvolutionSpec& /*convolution*/) {
  return no_kernels_for("short convolutions");
}

std::optional<std::string> missing_mixer(const NoMixer& /*none*/) { return no_kernels_for("layers without a mixer"); }

std::optional<std::string> missing_mixer(const DeltaNetSpec& delta) {
  if (delta.key_size <= delta_max_key_size && delta.taps <= delta_max_taps) return std::nullopt;
  return fmt::format("the GPU's Gated DeltaNet takes keys of up to {} and {} taps, not {} and {}", delta_max_key_size,
                     delta_max_taps, delta.key_size, delta.taps);
}

std::optional<std::string> missing_step(const LayerSpec& layer) {
  const auto in_an_ffn = [&](bool FfnSpec::*feature) { return std::ranges::any_of(layer.ffns, feature); };
  if (layer.ffns.empty()) return no_kernels_for("layers without an FFN");
  if (in_an_ffn(&FfnSpec::takes_embedding)) return no_kernels_for("per-layer embeddings");
  if (in_an_ffn(&FfnSpec::has_expert_scales)) return no_kernels_for("a scale on each expert");
  if (layer.has_expert_norms) return no_kernels_for("experts with norms of their own");
  if (layer.has_output_scale) return no_kernels_for("a scale on a layer's output");
  return std::nullopt;
}

std::optional<std::string> missing_product(const ProductSpec& product, const PackedMatrix& matrix) {
  const Rotation& rotation = matrix.rotation;
  if (finish_shared_bytes(rotation.length / std::min(rotation.block, codes::tile), 1, 1) <= max_dynamic_shared)
    return std::nullopt;
  return fmt::format("no GPU kernel rotates the {} outputs of {}", rotation.length, product.name);
}

std::optional<std::string> missing_product(const ProductSpec& product, const SourceMatrix& matrix) {
  const size_t parts = for_each_joined_part(matrix, [](size_t /*index*/, const JoinedPart& /*joined*/) {});
  if (parts <= max_parts) return std::nullopt;
  return fmt::format("no GPU kernel takes {} in {} parts of different types", product.name, parts);
}

}  // namespace

std::optional<std::string> missing_kernel(const Model& model) {
  if (model.exact) return no_kernels_for("--exact");
  for (const LayerSpec& layer : model.config.specs) {
    if (auto missing = std::visit([](const auto& mixer) { return missing_mixer(mixer); }, layer.mixer)) return missing;
    if (auto missing = missing_step(layer)) return missing;
    for (const ProductSpec& product : layer.products) {
      if (model.matrices(product).empty()) continue;
      const auto check = [&](const auto& matrix) { return missing_product(product, matrix); };
      if (auto missing = std::visit(check, model.matrices(product).front())) return missing;
    }
  }
  if (model.packing && padded_length(model.config.width) > max_dynamic_shared) {
    return fmt::format("no GPU kernel takes a packed model of width {}", model.config.width);
  }
  return std::nullopt;
}

}  // namespace hotrow::gpu
