#include "gpu/model/footprint.h"

#include <algorithm>

#include "gpu/driver/arena.h"
#include "gpu/kernels/stored.h"

namespace hotrow::gpu::footprint {
namespace {

uint64_t padded(uint64_t bytes) { return round_up(bytes, Arena::alignment); }
uint64_t floats(const std::vector<float>& values) { return padded(values.size() * sizeof(float)); }

template <class First, class Last>
Bytes spanning(std::span<const First> first, std::span<const Last> last) {
  return {std::as_bytes(first).data(), std::as_bytes(last).data() + last.size_bytes()};
}

uint64_t dense(const DenseMatrix& matrix, size_t heads = 1) {
  return heads * (padded(bytes_in(matrix) / heads) + sizeof(StoredView));
}

uint64_t streams(const StreamMatrices& matrices) {
  return matrices.bytes() > 0 ? dense(matrices.down) + dense(matrices.up) + dense(matrices.inject) : 0;
}

// With the padding of its rows.
uint64_t without_rows(const SourceMatrix& matrix) {
  uint64_t bytes = sizeof(StoredView);
  for (const SourceMatrix::Part& part : matrix.parts) bytes += floats(part.bias) + Arena::alignment;
  return bytes;
}

uint64_t without_rows(const PackedMatrix& matrix) {
  return padded(constants_of(matrix).size()) + sizeof(MatrixView) + 2 * Arena::alignment;
}

}  // namespace

Bytes constants_of(const PackedMatrix& matrix) { return spanning(matrix.row_input, matrix.exact); }

Bytes all_of(const PackedVocabulary& head) { return spanning(head.mean_row, head.codes); }

std::span<const float> mixer_of(const Rotation& rotation) {
  return {rotation.mixer, rotation.blocks * rotation.blocks};
}

size_t frame_pieces(const Matrix& matrix) {
  const auto* source = std::get_if<SourceMatrix>(&matrix);
  return source != nullptr ? source->parts.size() : 2;
}

Bytes frame_piece(const Matrix& matrix, size_t piece) {
  if (const auto* packed = std::get_if<PackedMatrix>(&matrix)) {
    const auto plane = static_cast<codes::Plane>(piece);
    return std::as_bytes(packed->plane_rows(plane, 0, packed->runs().rows(plane)));
  }
  const DenseMatrix& weights = std::get<SourceMatrix>(matrix).parts[piece].weights;
  return {weights.data, bytes_in(weights)};
}

uint64_t piece_offset(const Matrix& matrix, size_t piece) {
  uint64_t bytes = 0;
  for (size_t before = 0; before < piece; ++before) bytes += padded(frame_piece(matrix, before).size());
  return bytes;
}

uint64_t base(const Model& model) {
  const uint64_t per_layer = model.config.per_layer.size > 0 ? dense(model.per_layer_projection) +
                                                                   padded(model.config.per_layer.size * sizeof(float))
                                                             : 0;
  return per_layer + floats(model.final_norm) + floats(model.final_norm_bias) + floats(model.config.alibi_slopes) +
         4 * Arena::alignment;
}

uint64_t layer(const Model& model, size_t index) {
  const Layer& layer = model.layers[index];
  uint64_t bytes = padded(bytes_in(layer.router));
  for (const std::vector<float>& vector : layer.vectors) bytes += floats(vector);
  for (const std::vector<Matrix>& matrices : layer.matrices) {
    for (const Matrix& matrix : matrices)
      bytes += std::visit([](const auto& kind) { return without_rows(kind); }, matrix);
    if (model.packing && !matrices.empty())
      bytes += padded(mixer_of(std::get<PackedMatrix>(matrices.front()).rotation).size_bytes());
  }
  if (const LayerSpec& spec = model.config.specs[index]; spec.has_latents()) {
    bytes += dense(layer.latent.query_up) + dense(layer.latent.key_up, spec.attention().heads) +
             dense(layer.latent.value_up, spec.attention().heads);
  }
  bytes += streams(layer.mixer_streams) + streams(layer.ffn_streams);
  if (model.config.specs[index].expert_latent_size() > 0) {
    bytes += dense(layer.expert_latents.down) + dense(layer.expert_latents.up);
  }
  if (!layer.neurons) return bytes;
  const NeuronFfn& ffn = *layer.neurons;
  if (const LayerSpec& spec = model.config.specs[index]; spec.has_router())
    bytes += spec.router().experts * (sizeof(StoredView) + sizeof(uint32_t) + 2 * Arena::alignment);
  return bytes + ffn.predictor_bytes() + without_rows(ffn.reduce) + without_rows(ffn.expand) +
         without_rows(ffn.gate_up) + floats(ffn.down.bias) + 3 * Arena::alignment;
}

uint64_t ngrams(const Layer& layer) {
  return layer.ngrams.bytes() > 0 ? dense(layer.ngrams.key) + dense(layer.ngrams.value) : 0;
}

uint64_t head(const Model& model) {
  const auto* packed = std::get_if<PackedVocabulary>(&model.head);
  const uint64_t mix = streams(model.head_streams());
  if (packed == nullptr) return mix + dense(std::get<DenseMatrix>(model.head));
  return mix + padded(all_of(*packed).size()) + padded(mixer_of(packed->rotation).size_bytes());
}

uint64_t neuron(const NeuronFfn& ffn) { return ffn.neuron_bytes() + sizeof(uint32_t); }

uint64_t frame(const Model& model, const ProductSpec& product) {
  uint64_t most = 0;
  for (const Matrix& matrix : model.matrices(product))
    most = std::max(most, piece_offset(matrix, frame_pieces(matrix)));
  return most;
}

uint64_t frame(const Model& model, size_t layer) {
  uint64_t bytes = 0;
  for (const ProductSpec& product : model.config.specs[layer].routed_products()) bytes += frame(model, product);
  return bytes;
}

}  // namespace hotrow::gpu::footprint
