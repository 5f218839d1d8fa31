// What the kernels cannot run.
#include <fmt/core.h>

#include <algorithm>

#include "gpu/kernels/delta_net.h"
#include "gpu/kernels/mamba.h"
#include "gpu/model/launcher.h"
#include "gpu/prefill/joined_parts.h"
#include "runtime/weights/codes.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {
namespace {

static_assert(max_attention_head_size <= wide_head_size);
std::optional<std::string> missing_mixer(const AttentionSpec& /*attention*/) { return std::nullopt; }
std::optional<std::string> missing_mixer(const ShortConvolutionSpec& /*convolution*/) { return std::nullopt; }
std::optional<std::string> missing_mixer(const NoMixer& /*none*/) { return std::nullopt; }

std::optional<std::string> missing_mixer(const LatentAttentionSpec& latent) {
  if (latent.cached.head_size <= head_chunk) return std::nullopt;
  return fmt::format("the GPU's latent attention takes up to {} elements for RoPE, not {}", head_chunk,
                     latent.cached.head_size);
}

std::optional<std::string> missing_mixer(const MambaSpec& mamba) {
  if (mamba.state_size <= mamba_max_state_size) return std::nullopt;
  return fmt::format("the GPU's Mamba-2 takes states of up to {}, not {}", mamba_max_state_size, mamba.state_size);
}

std::optional<std::string> missing_mixer(const DeltaNetSpec& delta) {
  if (delta.key_size <= delta_max_key_size && delta.taps <= delta_max_taps) return std::nullopt;
  return fmt::format("the GPU's Gated DeltaNet takes keys of up to {} and {} taps, not {} and {}", delta_max_key_size,
                     delta_max_taps, delta.key_size, delta.taps);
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
  if (model.exact) return "there are no GPU kernels for --exact";
  for (const LayerSpec& layer : model.config.specs) {
    if (auto missing = std::visit([](const auto& mixer) { return missing_mixer(mixer); }, layer.mixer)) return missing;
    for (const ProductSpec& product : layer.products) {
      if (model.matrices(product).empty()) continue;
      const auto check = [&](const auto& matrix) { return missing_product(product, matrix); };
      if (auto missing = std::visit(check, model.matrices(product).front())) return missing;
    }
  }
  if (model.has_packed_head() && padded_length(model.config.width) > max_dynamic_shared) {
    return fmt::format("no GPU kernel takes a packed model of width {}", model.config.width);
  }
  return std::nullopt;
}

}  // namespace hotrow::gpu
