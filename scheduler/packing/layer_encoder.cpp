#include "scheduler/packing/layer_encoder.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "runtime/loading/packed_file.h"
#include "scheduler/packing/gradient/layer_gradient.h"
#include "scheduler/packing/matrix_encoder.h"
#include "scheduler/packing/side_matrices.h"

namespace hotrow {
namespace {

// No output may count for less than this share of the mean, or its scale would swamp the others' precision.
constexpr float least_importance = 1e-4F;

struct StakedMatrix {
  EncodedMatrix encoded;
  double cost;  // of a squared coefficient of 1, for each weight
};

StakedMatrix encode_by_importance(cpu::Team& team, const SourceMatrix& matrix, std::vector<float> importance,
                                  const InputStatistics& inputs) {
  const double mean = std::reduce(importance.begin(), importance.end(), 0.0) / static_cast<double>(importance.size());
  for (float& value : importance) value = mean > 0 ? std::max(static_cast<float>(value / mean), least_importance) : 1;
  StakedMatrix staked{encode_matrix(team, matrix, importance, inputs), 0};
  const PackedMatrix& packed = staked.encoded.view;
  for (size_t n = 0; n < importance.size(); ++n) {
    staked.cost +=
        std::pow(to_float(packed.output_scale[n]), 2) * importance[n] * mean / static_cast<double>(packed.length());
  }
  return staked;
}

// No gradient reaches an indexer, which only chooses. Its outputs are kept as well as the queries and keys are.
void protect_indexer(const AttentionSpec& attention, std::span<float> importance) {
  if (attention.indexer.heads == 0) return;
  const std::span scored = importance.first(attention.queries() + attention.keys());
  std::ranges::fill(importance.subspan(attention.first_index_query()),
                    std::reduce(scored.begin(), scored.end()) / static_cast<float>(scored.size()));
}

void encode_product(cpu::Device& source, const ProductSpec& product, std::span<InputSamples> samples,
                    const Sensitivity& sensitivity, ContainerWriter& writer) {
  const Model& model = source.model();
  for (size_t expert = 0; expert < samples.size(); ++expert) samples[expert].costs = sensitivity.costs(product, expert);
  // The activations that feed `down` crowd around zero, where they are skipped. Centring would move them away.
  const auto statistics = input_statistics(samples, product.inputs, product.from != Port::neurons);
  std::vector<StakedMatrix> experts;
  std::vector<float> use_energies;
  for (size_t expert = 0; expert < samples.size(); ++expert) {
    const auto& matrix = std::get<SourceMatrix>(model.matrices(product)[expert]);
    std::vector<size_t> parts;
    for (const SourceMatrix::Part& part : matrix.parts) parts.push_back(part.weights.outputs);
    std::vector<float> importance = sensitivity.importance(product, expert, parts);
    if (product.to == Port::mixer) protect_indexer(model.config.specs[product.layer].attention(), importance);
    experts.push_back(encode_by_importance(source.team(), matrix, std::move(importance), statistics[expert]));
    append_use_energies(experts.back().encoded.view, samples[expert], use_energies);
  }
  const float typical = std::max(median(use_energies), 1e-30F);
  for (size_t expert = 0; expert < experts.size(); ++expert) {
    EncodedMatrix& encoded = experts[expert].encoded;
    encoded.view.header.energy_unit = typical;
    for (float& energy : encoded.row_energy) energy = std::min(energy / typical, 1e30F);
    writer.add(matrix_section(product, expert), encoded.bytes());
    writer.add(gain_section(product, expert), std::as_bytes(std::span(encoded.row_energy)));
    writer.add_value(stake_section(product, expert), static_cast<float>(experts[expert].cost * typical));
  }
}

// A few rows at a time, since the table can be larger than memory.
void write_ngram_table(cpu::Device& source, const std::vector<NgramTable::Shard>& shards, size_t layer,
                       ContainerWriter& writer) {
  constexpr size_t section_rows = 1 << 20;
  for (const NgramTable::Shard& shard : shards) {
    for (size_t first = 0; first < shard.rows.outputs; first += section_rows) {
      const DenseMatrix rows = output_range(shard.rows, first, std::min(section_rows, shard.rows.outputs - first));
      const Bytes stored{rows.data, bytes_in(rows)};
      request_pages(stored);  // its faults read nothing ahead
      Buffer<std::byte> copy;
      write_ngram_shard(writer, {shard.first_row + first, round_side_matrix(source.team(), rows, copy)}, layer);
      source.model().surrender_pages(stored);
    }
  }
}

void write_all_but_products(cpu::Device& source, size_t index, ContainerWriter& writer) {
  Layer layer = source.model().layers[index];
  write_ngram_table(source, std::exchange(layer.ngram_table.shards, {}), index, writer);
  write_with_side_matrices(source.team(), std::move(layer), index, writer);
}

}  // namespace

std::string gain_section(const ProductSpec& product, size_t expert) {
  return matrix_section(product, expert) + "/gain";
}

std::string stake_section(const ProductSpec& product, size_t expert) {
  return matrix_section(product, expert) + "/stake";
}

void encode_layer(cpu::Device& source, size_t layer, Passages& text, std::span<float> gradient,
                  ContainerWriter& writer) {
  const LayerSpec& spec = source.model().config.specs[layer];
  InputRecorder inputs(spec);
  Sensitivity sensitivity(spec);
  {
    LayerGradient pass(source, layer, inputs);
    source.set_observer(&pass);
    for (size_t passage = 0; passage < text.size(); ++passage) {
      text.run_layer(source, layer, passage);
      pass.take_back(
          {&gradient[text.start(passage) * spec.residual_floats()], spec.residual_floats()},
          [&](const ProductSpec& product, const OutputGradients& gradients) { sensitivity.add(product, gradients); },
          text.shared_rows(gradient, layer, passage));
    }
    source.set_observer(nullptr);
  }
  write_all_but_products(source, layer, writer);
  for (const ProductSpec& product : spec.products)
    encode_product(source, product, inputs.samples(product), sensitivity, writer);
}

}  // namespace hotrow
