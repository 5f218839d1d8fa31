#include "tests/support/generated_model.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include "predictor/selection/selection.h"
#include "runtime/loading/packed_file.h"
#include "runtime/model/documents.h"

namespace hotrow::test {
namespace {

constexpr float level_rms = 13.0F;  // of uniformly random codes
// Of each product's inputs and outputs. Attention averages about 64 values, and branches are weak so that the
// residual keeps its statistics from layer to layer.
float input_rms(const ProductSpec& product) {
  if (product.from == Port::residual) return 1;
  return product.from == Port::mixer ? 0.2F : 0.6F;
}
float output_rms(const ProductSpec& product) { return product.to == Port::residual ? 0.05F : 1; }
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
  const PackedMatrix::Header header{inputs,        static_cast<uint32_t>(product.outputs),
                                    exact_rows,    static_cast<uint32_t>(packing.fine_share * rows),
                                    energy / rows, 1};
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
      return static_cast<uint8_t>(
          std::lround(255 * std::erfc(threshold / (scales[row] * input_rms(product) * std::numbers::sqrt2))));
    };
    writable(matrix.row_scale)[row] = to_bfloat(scales[row]);
    writable(matrix.coarse_frequency)[row] = frequency(thresholds.coarse);
    writable(matrix.fine_frequency)[row] = frequency(thresholds.fine);
  }
  std::fill_n(writable(matrix.output_scale).begin(), header.outputs,
              to_bfloat(output_rms(product) / (level_rms * std::sqrt(energy))));
  if (packing.with_codes) fill_codes(matrix.codes, random);
  return matrix;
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

GeneratedModel::GeneratedModel(const TinyShape& shape, const GeneratedPacking& packing)
    : config_(tiny_config(shape)),
      tokenizer_(tiny_tokenizer()),
      model_{.name = "generated", .documents = {{"config.json", config_}, {"tokenizer.json", tokenizer_}}} {
  const ModelConfig& config = model_.config = read_config(model_);
  std::mt19937_64 random(shape.seed);
  Layer layer{.sink_norm = 1e30F};
  for (const Vector norm : {Vector::attention_norm, Vector::ffn_norm}) layer.vectors[norm].assign(config.width, 1);
  double bits = 0;
  for (const ProductSpec& product : config.specs.front().products) {
    const PackedMatrix matrix = generate_matrix(product, packing, matrices_.emplace_back(), random);
    layer.matrices.push_back({matrix});
    const double rows =
        std::accumulate(matrix.coarse_frequency.begin(), matrix.coarse_frequency.end(), 0.0) +
        std::accumulate(matrix.fine_frequency.begin(), matrix.fine_frequency.begin() + matrix.header.fine_rows, 0.0);
    bits += 8 * (rows / 255 * matrix.row_bytes() + matrix.fixed_bytes());
  }
  model_.layers.assign(config.layers, layer);
  model_.embedding = model_.head = generate_vocabulary(config, packing.with_codes, vocabulary_, random);
  // Logits with a deviation of 2.3, so that the head refines a few percent of them, as it does for a real model.
  model_.final_norm.assign(config.width, 2.3F / std::sqrt(static_cast<float>(config.width)));
  model_.packing = {.lambda = packing.lambda, .bits_read_per_weight = bits * config.layers / config.layer_weights()};
}

void GeneratedModel::write(const Path& path) const {
  ContainerWriter writer(path);
  write_model_description(writer, model_);
  for (size_t layer = 0; layer < model_.layers.size(); ++layer) {
    write_layer_vectors(writer, model_.layers[layer], layer);
    for (const ProductSpec& product : model_.config.specs[layer].products)
      writer.add(matrix_section(product, 0), matrices_[product].span());
  }
  writer.add(embedding_section, vocabulary_.span());
  if (!model_.config.tied_head) writer.add(head_section, vocabulary_.span());
  writer.finish();
}

}  // namespace hotrow::test
