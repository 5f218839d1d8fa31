#include "runtime/model/model.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/base/error.h"
#include "runtime/model/tensors.h"

namespace hotrow {
namespace {

bool is_finite(const DenseMatrix& matrix) {
  std::vector<float> row(matrix.inputs);
  for (size_t output = 0; output < matrix.outputs; ++output) {
    read_weights(matrix, output, 0, row.size(), row.data());
    float zero = 0;
#pragma omp simd reduction(+ : zero)
    for (size_t i = 0; i < matrix.inputs; ++i) zero += row[i] * 0;
    if (std::isnan(zero)) return false;
  }
  return true;
}

}  // namespace

SourceMatrix::Part SourceMatrix::Part::range(size_t first, size_t count) const {
  Part part{name, output_range(weights, first, count)};
  if (!bias.empty()) part.bias.assign(&bias[first], &bias[first] + count);
  return part;
}

size_t SourceMatrix::outputs() const {
  size_t total = 0;
  for (const Part& part : parts) total += part.weights.outputs;
  return total;
}

uint64_t SourceMatrix::bytes() const {
  uint64_t total = 0;
  for (const Part& part : parts) total += bytes_in(part.weights);
  return total;
}

float use_frequency(const Matrix& matrix) {
  const auto* packed = std::get_if<PackedMatrix>(&matrix);
  return packed != nullptr ? packed->header.use_frequency : std::get<SourceMatrix>(matrix).use_frequency;
}

uint64_t NeuronFfn::neuron_bytes() const { return (gate_up.bytes() + bytes_in(down.weights)) / down.weights.outputs; }

std::vector<float> Model::per_layer_norm_weights() const {
  std::vector<float> weights(config.per_layer.size);
  if (!weights.empty()) read_weights(per_layer_norm, 0, 0, weights.size(), weights.data());
  for (float& weight : weights) weight /= std::numbers::sqrt2_v<float>;
  return weights;
}

float Model::per_layer_table_scale() const { return std::sqrt(static_cast<float>(config.per_layer.size) / 2); }

uint64_t Model::file_bytes() const {
  uint64_t bytes = 0;
  for (const auto& file : files) bytes += file->bytes().size();
  return bytes;
}

uint64_t Model::ngram_table_bytes() const {
  uint64_t bytes = 0;
  for (const Layer& layer : layers) bytes += layer.ngram_table.bytes();
  return bytes;
}

uint64_t Model::expert_bytes() const {
  uint64_t bytes = 0;
  for (const LayerSpec& layer : config.specs) {
    for (const ProductSpec& product : layer.routed_products()) {
      for (const Matrix& matrix : matrices(product)) {
        const auto* packed = std::get_if<PackedMatrix>(&matrix);
        bytes += packed != nullptr ? section_size(packed->header) : std::get<SourceMatrix>(matrix).bytes();
      }
    }
  }
  return bytes;
}

void Model::require_unchanged() const {
  for (const auto& file : files) file->require_unchanged();
}

void Model::release_pages() const {
  for (const auto& file : files) hotrow::release_pages(file->bytes());
}

void Model::surrender_pages(Bytes weights) const {
  for (const auto& file : files) file->surrender(weights);
}

size_t Model::largest_rank() const {
  size_t rank = 0;
  for (const Layer& layer : layers) rank = std::max(rank, layer.neurons ? layer.neurons->rank() : 0);
  return rank;
}

std::vector<SourceMatrix::Part> Model::source_matrices() const {
  std::vector<SourceMatrix::Part> all;
  const auto add = [&](const std::string& label, const DenseMatrix* weights) {
    if (weights != nullptr && weights->data != nullptr) all.push_back({label, *weights});
  };
  const auto add_parts = [&](const SourceMatrix* matrix) {
    if (matrix == nullptr) return;
    for (const SourceMatrix::Part& part : matrix->parts) add(part.name, &part.weights);
  };
  add("of the embedding", std::get_if<DenseMatrix>(&embedding));
  add("of positions", &positions);
  add("project_in", &project_in);
  add("of per-layer embeddings", &per_layer_table);
  add("of per-layer embeddings' projection", &per_layer_projection);
  add("of per-layer embeddings' norm", &per_layer_norm);
  for (size_t index = 0; index < layers.size(); ++index) {
    const Layer& layer = layers[index];
    add(fmt::format("of layer {}'s router", index), &layer.router);
    for (const SideTensor& tensor : tensor_registry().side) {
      add(fmt::format("of layer {}'s {}", index, tensor.name), &tensor.of(layer));
    }
    for (const std::vector<Matrix>& matrices : layer.matrices) {
      for (const Matrix& matrix : matrices) add_parts(std::get_if<SourceMatrix>(&matrix));
    }
    if (!layer.neurons) continue;
    for (const SourceMatrix* matrix : {&layer.neurons->reduce, &layer.neurons->expand, &layer.neurons->gate_up}) {
      add_parts(matrix);
    }
    add(layer.neurons->down.name, &layer.neurons->down.weights);
  }
  add("of the head's streams", &head_streams_down);
  add("of the head's streams", &head_streams_up);
  add("project_out", &project_out);
  if (!config.tied_head) add("of the head", std::get_if<DenseMatrix>(&head));
  return all;
}

void Model::refuse_damaged_weights() const {
  constexpr auto fix = "the weights are damaged: download or copy the model again";
  for (const SourceMatrix::Part& part : source_matrices()) {
    if (is_finite(part.weights)) continue;
    throw Error(fmt::format("{}: tensor {} holds NaN or infinite weights", path.string(), part.name), fix);
  }
  throw Error(fmt::format("{} gives NaN or infinite logits", path.string()), fix);
}

}  // namespace hotrow
