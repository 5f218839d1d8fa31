#include "scheduler/packing/draft.h"

#include <algorithm>
#include <cmath>

#include "runtime/loading/packed_file.h"
#include "scheduler/packing/draft_files.h"
#include "scheduler/packing/layer_encoder.h"
#include "scheduler/packing/neuron_encoder.h"
#include "scheduler/packing/side_matrices.h"

namespace hotrow {
namespace {

// Of the median stake, added to each: other text may need a matrix that the calibration text hardly did.
constexpr float least_stake = 0.05F;

}  // namespace

Draft::Draft(cpu::Team& team, const Model& source, Passages& calibration, Passages& reference, const Path& folder,
             Reporter& reporter)
    : model_(source), displaced_(source.config.layers) {
  const ModelConfig& config = source.config;
  write_draft_files(team, source, calibration, reference, folder, reporter);

  std::vector<float> first_stakes;  // one for each product of each layer, so that experts do not outvote the rest
  for (size_t layer = 0; layer < config.layers; ++layer) {
    const Container& part = parts_.emplace_back(layer_file(folder, layer));
    model_.layers[layer] = open_packed_layer(part, config, layer);
    displaced_[layer].resize(config.specs[layer].products.size());
    for (const ProductSpec& product : config.specs[layer].products) {
      for (size_t expert = 0; expert < model_.matrices(product).size(); ++expert) {
        auto& matrix = std::get<PackedMatrix>(model_.matrices(product)[expert]);
        ranked_.push_back({&matrix, part.array<float>(gain_section(product, expert), matrix.rows()),
                           part.array<float>(stake_section(product, expert), 1)[0]});
        if (expert == 0) first_stakes.push_back(ranked_.back().stake);
      }
    }
  }
  const float usual = median(first_stakes);
  for (RankedMatrix& ranked : ranked_) {
    ranked.stake = usual > 0 ? least_stake + std::min(ranked.stake / usual, 1e6F) : 1;
    ranked.matrix->header.energy_unit /= ranked.stake;
  }
  open_packed_vocabulary(parts_.emplace_back(vocabulary_file(folder)), model_);
  model_.per_layer_table = round_side_matrix(team, source.per_layer_table, folder / "per-layer-table", model_);
  for (const Container& part : parts_) part.verify(team.threads(), false);
  model_.packing.emplace();
  for (size_t layer = 0; layer < config.layers; ++layer) {  // so that the model's size counts their scores
    if (can_predict_neurons(config, layer)) model_.packing->predictors.emplace_back();
  }
  model_.exact = false;
}

void Draft::choose(double fine_share, float lambda) {
  model_.packing->lambda = lambda;
  const auto keep_from = [&](float least_gain) {
    double kept = 0, all = 0;
    for (const RankedMatrix& ranked : ranked_) {
      const auto end =
          std::upper_bound(ranked.gains.begin(), ranked.gains.end(), least_gain / ranked.stake, std::greater<>());
      ranked.matrix->header.fine_rows = static_cast<uint32_t>(end - ranked.gains.begin());
      kept += static_cast<double>(ranked.matrix->header.fine_rows * ranked.matrix->length());
      all += static_cast<double>(ranked.matrix->rows() * ranked.matrix->length());
    }
    return kept / all;
  };
  // Non-negative floats sort as their bit patterns do, so this finds the least gain that keeps within the share.
  uint32_t low = 0, high = std::bit_cast<uint32_t>(INFINITY);
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (keep_from(std::bit_cast<float>(middle)) <= fine_share) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  keep_from(std::bit_cast<float>(low));
}

void Draft::set_neurons(size_t layer, std::optional<NeuronFfn> ffn) {
  Layer& target = model_.layers[layer];
  if (ffn.has_value() != target.neurons.has_value()) {
    for (const ProductSpec& product : model_.config.specs[layer].products) {
      if (product.branch() == Branch::ffn) target.matrices[product].swap(displaced_[layer][product]);
    }
  }
  target.neurons = std::move(ffn);
}

Bytes Draft::section(const ProductSpec& product, size_t expert) const {
  return parts_[product.layer].section(matrix_section(product, expert));
}

}  // namespace hotrow
