#include "scheduler/packing/layer_survey.h"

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

constexpr auto energies_suffix = "/mean", squares_suffix = "/input", stake_suffix = "/stake", spread_suffix = "/range";

struct StakedMatrix {
  MatrixSurvey survey;
  double cost;  // of a squared coefficient of 1, for each weight
};

StakedMatrix survey_by_importance(cpu::Team& team, const SourceMatrix& matrix, std::vector<float> importance,
                                  const InputStatistics& inputs) {
  const double mean = std::reduce(importance.begin(), importance.end(), 0.0) / static_cast<double>(importance.size());
  for (float& value : importance) value = mean > 0 ? std::max(static_cast<float>(value / mean), least_importance) : 1;
  StakedMatrix staked{survey_matrix(team, matrix, importance, inputs), 0};
  const PackedMatrix& packed = staked.survey.view;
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

void survey_product(cpu::Device& source, const ProductSpec& product, std::span<InputSamples> samples,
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
    parts.reserve(matrix.parts.size());
    for (const SourceMatrix::Part& part : matrix.parts) parts.push_back(part.weights.outputs);
    std::vector<float> importance = sensitivity.importance(product, expert, parts);
    if (product.to == Port::mixer) protect_indexer(model.config.specs[product.layer].attention(), importance);
    experts.push_back(survey_by_importance(source.team(), matrix, std::move(importance), statistics[expert]));
    append_use_energies(experts.back().survey.view, samples[expert], use_energies);
  }
  const float typical = std::max(median(use_energies), 1e-30F);
  const auto tokens = static_cast<float>(use_energies.size()) / static_cast<float>(product.uses_per_token);
  EnergySpread spread;
  for (size_t expert = 0; expert < experts.size(); ++expert) {
    MatrixSurvey& survey = experts[expert].survey;
    const auto uses = static_cast<float>(samples[expert].uses());
    survey.view.header.energy_unit = typical;
    survey.view.header.use_frequency = uses / tokens;
    for (float& energy : survey.row_energy) energy /= uses + static_cast<float>(prior_uses);
    spread.add(survey.view, samples[expert], survey.row_energy);
    for (float& energy : survey.row_energy) energy = std::min(energy / typical, 1e20F);
    const std::string name = matrix_section(product, expert);
    const std::vector<float> squares = mean_squares(samples[expert], product.inputs);
    writer.add(name, survey.bytes());
    writer.add(name + energies_suffix, std::as_bytes(std::span(survey.row_energy)));
    writer.add(name + squares_suffix, std::as_bytes(std::span(squares)));
    writer.add_value(name + stake_suffix, static_cast<float>(experts[expert].cost * typical));
  }
  spread.accumulate();
  writer.add_value(matrix_section(product, 0) + spread_suffix, spread);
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

SurveyedMatrix::SurveyedMatrix(const Container& file, const ProductSpec& product, size_t expert) {
  const std::string name = matrix_section(product, expert);
  constants = file.section(name);
  energies = file.array<float>(name + energies_suffix, packed_view<PackedMatrix>(constants).rows());
  stake = file.array<float>(name + stake_suffix, 1)[0];
  spread = file.array<EnergySpread>(matrix_section(product, 0) + spread_suffix, 1).data();
  input_squares = file.array<float>(name + squares_suffix, product.inputs);
}

void survey_layer(cpu::Device& source, size_t layer, Passages& text, std::span<float> gradient,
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
    survey_product(source, product, inputs.samples(product), sensitivity, writer);
}

}  // namespace hotrow
