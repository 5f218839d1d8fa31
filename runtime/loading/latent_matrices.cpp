#include "runtime/loading/latent_matrices.h"

namespace hotrow {
namespace {

// Floats keep their type. Blocks cannot be transposed, and F16 adds little to their own rounding.
WeightType type_for_copy(const DenseMatrix& source) {
  if (!source.is_plain()) return WeightType::f32;
  return is_float(source.type) ? source.type : WeightType::f16;
}

}  // namespace

void split_latent_up(const DenseMatrix& both, const LatentAttentionSpec& spec, LatentMatrices& matrices, Model& model) {
  const WeightType type = type_for_copy(both);
  const size_t heads = spec.cached.heads, latents = spec.cached.latent_size, rows = spec.key_size + spec.value_size;
  const size_t key_bytes = bytes_for(type, latents * spec.key_size),
               value_bytes = bytes_for(type, spec.value_size * latents);
  std::vector<std::byte> keys(heads * key_bytes), values(heads * value_bytes);
  std::vector<float> given(rows * latents), transposed(latents * spec.key_size);
  for (size_t head = 0; head < heads; ++head) {
    for (size_t row = 0; row < rows; ++row) read_weights(both, head * rows + row, 0, latents, &given[row * latents]);
    for (size_t row = 0; row < spec.key_size; ++row) {
      for (size_t i = 0; i < latents; ++i) transposed[i * spec.key_size + row] = given[row * latents + i];
    }
    from_floats(type, transposed, &keys[head * key_bytes]);
    from_floats(type, std::span(given).subspan(transposed.size()), &values[head * value_bytes]);
  }
  matrices.key_up = {model.own(std::move(keys)).data(), type, heads * latents, spec.key_size};
  matrices.value_up = {model.own(std::move(values)).data(), type, spec.values(), latents};
}

}  // namespace hotrow
