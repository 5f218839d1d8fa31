#include "tests/support/generated_model.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include "predictor/selection/selection.h"
#include "runtime/base/error.h"
#include "runtime/loading/packed_file.h"
#include "runtime/model/documents.h"
#include "runtime/model/tensors.h"
#include "tests/support/helpers.h"
#include "tests/support/random_weights.h"

namespace hotrow::test {
namespace {

constexpr float level_rms = 13.0F;  // of uniformly random codes
// Of each product's inputs and outputs. Queries and keys are large, so that attention picks a few values at any depth.
// Branches are weak, so that the residual keeps its statistics from layer to layer.
float input_rms(const ProductSpec& product) { return product.from == Port::residual ? 1 : 0.6F; }
float output_rms(const ProductSpec& product) {
  if (product.to == Port::residual) return 0.05F * std::sqrt(static_cast<float>(product.uses_per_token));
  return product.to == Port::mixer ? 1.7F : 1;
}
constexpr size_t rows_per_exact_row = 600;  // as in real models

void fill_codes(std::span<const uint8_t> codes, std::mt19937_64& random) {
  for (size_t i = 0; i < codes.size(); i += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(&writable(codes)[i], &word, sizeof word);
  }
}

PackedMatrix generate_matrix(const ProductSpec& product, const GeneratedPacking& packing, Buffer<std::byte>& section,
                             std::mt19937_64& random) {
  const auto inputs = static_cast<uint32_t>(product.inputs);
  const uint32_t exact_rows = inputs / rows_per_exact_row, rows = inputs - exact_rows;
  std::vector<float> scales(rows);
  for (size_t row = 0; row < rows; ++row) scales[row] = 1 / std::sqrt(1 + 16.F * row / rows);
  const float energy =
      std::inner_product(scales.begin(), scales.end(), scales.begin(), 0.F) * input_rms(product) * input_rms(product);
  const float router_weight = 1.F / product.uses_per_token;
  const PackedMatrix::Header header{.inputs = inputs,
                                    .outputs = static_cast<uint32_t>(product.outputs),
                                    .exact_rows = exact_rows,
                                    .fine_rows = static_cast<uint32_t>(packing.fine_share * rows),
                                    .energy_unit = energy / rows * router_weight * router_weight,
                                    .use_frequency = static_cast<float>(product.uses_per_token) / product.matrices};
  section = Buffer<std::byte>(section_size(header));
  std::memcpy(section.data(), &header, sizeof header);
  const PackedMatrix matrix = lay_out(header, section.data());

  std::vector<uint16_t> order(inputs);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  std::copy_n(order.begin(), rows, writable(matrix.row_input).begin());
  std::copy_n(order.begin() + rows, exact_rows, writable(matrix.exact_input).begin());
  const Thresholds thresholds = thresholds_for(header, packing.lambda);
  for (size_t row = 0; row < rows; ++row) {
    const auto frequency = [&](float threshold) {  // of a Gaussian input's coefficient reaching it
      return static_cast<uint8_t>(std::lround(
          255 * std::erfc(threshold / router_weight / (scales[row] * input_rms(product) * std::numbers::sqrt2))));
    };
    writable(matrix.row_scale)[row] = to_bfloat(scales[row]);
    writable(matrix.coarse_frequency)[row] = frequency(thresholds.coarse);
    writable(matrix.fine_frequency)[row] = frequency(thresholds.fine);
  }
  std::fill_n(writable(matrix.output_scale).begin(), header.outputs,
              to_bfloat(output_rms(product) / (level_rms * std::sqrt(energy))));
  if (!packing.with_codes) return matrix;
  fill_codes(matrix.codes, random);
  std::normal_distribution<float> weight(0, output_rms(product) / input_rms(product) / std::sqrt(inputs));
  for (size_t row = 0; row < exact_rows; ++row) {
    std::generate_n(&writable(matrix.exact)[row * matrix.length()], header.outputs,
                    [&] { return to_bfloat(weight(random)); });
  }
  return matrix;
}

std::vector<float> generate_vector(const VectorTensor& tensor, size_t size, unsigned seed) {
  if (tensor.is_norm || tensor.vector == Vector::state_norm) {
    const bool of_scores = tensor.vector == Vector::query_norm || tensor.vector == Vector::key_norm;
    return std::vector<float>(size, of_scores ? 1.7F : 1);
  }
  if (tensor.vector == Vector::decay_rate) return std::vector<float>(size, -0.1F);
  return random_floats(size, seed, tensor.vector == Vector::shared_gate ? 1 / std::sqrt(size) : 0.3F);
}

double bits_read(const PackedMatrix& matrix) {
  const double rows =
      std::accumulate(matrix.coarse_frequency.begin(), matrix.coarse_frequency.end(), 0.0) +
      std::accumulate(matrix.fine_frequency.begin(), matrix.fine_frequency.begin() + matrix.header.fine_rows, 0.0);
  return 8 * (rows / 255 * matrix.row_bytes() + matrix.fixed_bytes());
}

PackedVocabulary generate_vocabulary(const ModelConfig& config, bool with_codes, Buffer<std::byte>& section,
                                     std::mt19937_64& random) {
  const PackedVocabulary::Header header{static_cast<uint32_t>(config.vocabulary), static_cast<uint32_t>(config.width)};
  section = Buffer<std::byte>(section_size(header));
  std::memcpy(section.data(), &header, sizeof header);
  const PackedVocabulary table = lay_out(header, section.data());
  std::ranges::fill(writable(table.column_scale), 1.F);
  std::ranges::fill(writable(table.row_scale), to_bfloat(1 / level_rms));
  if (with_codes) fill_codes(table.codes, random);
  return table;
}

}  // namespace

TinyShape shape_named(std::string_view name) {
  const TinyShape small{.width = 256, .neurons = 512, .heads = 4, .head_size = 64, .vocabulary = 512};
  TinyShape small_moe = small;
  small_moe.neurons = 256;
  small_moe.experts = 8;
  small_moe.experts_used = 2;
  small_moe.delta_heads = 2;
  small_moe.delta_size = 64;
  const std::map<std::string_view, TinyShape> shapes = {
      {"8b", shape_8b},   {"9b", shape_9b}, {"32b", shape_32b},      {"35b-a3b", shape_35b_a3b},
      {"70b", shape_70b}, {"small", small}, {"small-moe", small_moe}};
  if (const auto found = shapes.find(name); found != shapes.end()) return found->second;
  std::string known;
  for (const auto& shape : shapes) known += " " + std::string(shape.first);
  throw Error("no shape is called " + std::string(name), "use one of" + known);
}

GeneratedModel::GeneratedModel(const TinyShape& shape, const GeneratedPacking& packing)
    : config_(tiny_config(shape)),
      tokenizer_(tiny_tokenizer()),
      model_{.name = "generated", .documents = {{"config.json", config_}, {"tokenizer.json", tokenizer_}}} {
  const ModelConfig& config = model_.config = read_config(model_);
  generate_layers(packing, shape.seed);
  std::mt19937_64 random(shape.seed);
  model_.embedding = generate_vocabulary(config, packing.with_codes, embedding_, random);
  model_.head = config.tied_head ? model_.embedding : generate_vocabulary(config, packing.with_codes, head_, random);
  // Logits with a deviation of 2.3, so that the head refines a few percent of them, as it does for a real model.
  model_.final_norm.assign(config.width, 2.3F / std::sqrt(static_cast<float>(config.width)));
  double bits = 0;
  for (const LayerSpec& layer : config.specs) {
    for (const ProductSpec& product : layer.products)
      bits += bits_read(model_.packed(product)) * product.uses_per_token;
  }
  model_.packing = {.lambda = packing.lambda, .bits_read_per_weight = bits / config.active_layer_weights()};
}

void GeneratedModel::generate_layers(const GeneratedPacking& packing, unsigned seed) {
  const ModelConfig& config = model_.config;
  model_.layers.assign(config.layers, {.sink_norm = 1e30F});
  matrices_.resize(config.layers);
  for (const LayerSpec& spec : config.specs) {
    Layer& layer = model_.layers[spec.index];
    for (const VectorTensor& tensor : tensor_registry().vectors)
      layer.vectors[tensor.vector] = generate_vector(tensor, tensor.size(spec), ++seed);
    for (const ProductSpec& product : spec.products) {
      layer.matrices.emplace_back(product.matrices);
      matrices_[spec.index].emplace_back(product.matrices);
    }
    if (!spec.has_router()) continue;
    const size_t experts = spec.router().experts;
    const auto& weights =
        model_.own(random_rows(WeightType::bf16, experts, config.width, 1 / std::sqrt(config.width), ++seed));
    layer.router = {.data = weights.data(), .type = WeightType::bf16, .outputs = experts, .inputs = config.width};
  }
#pragma omp parallel for schedule(dynamic)
  for (size_t layer = 0; layer < config.layers; ++layer) {
    std::mt19937_64 random(seed + layer);
    for (const ProductSpec& product : config.specs[layer].products) {
      for (size_t expert = 0; expert < product.matrices; ++expert) {
        model_.matrices(product)[expert] = generate_matrix(product, packing, matrices_[layer][product][expert], random);
      }
    }
  }
}

void GeneratedModel::write(const Path& path) const {
  ContainerWriter writer(path);
  write_model_description(writer, model_);
  for (size_t layer = 0; layer < model_.layers.size(); ++layer) {
    write_layer_vectors(writer, model_.layers[layer], layer);
    for (const ProductSpec& product : model_.config.specs[layer].products) {
      for (size_t expert = 0; expert < product.matrices; ++expert) {
        writer.add(matrix_section(product, expert), matrices_[layer][product][expert].span());
      }
    }
  }
  writer.add(embedding_section, embedding_.span());
  if (!model_.config.tied_head) writer.add(head_section, head_.span());
  writer.finish();
}

}  // namespace hotrow::test
