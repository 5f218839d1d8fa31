#include "scheduler/packing/allocation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/weights/row_codec.h"

namespace hotrow {
namespace {

// Other text may need a matrix that the calibration text hardly did, so this share of the median stake is added to
// each.
constexpr float least_stake = 0.05F;
// An expert sees few tokens, and other text favours other experts. So its figures move this far towards its peers'.
constexpr float stake_shrinkage = 0.5F, frequency_shrinkage = 0.8F;
// A text's first token becomes its attention sink by way of the first layers, and a router makes that a switch: for a
// few tokens, small errors there lose the sink and the whole text. Calibration's gradients meet too few first tokens to
// show it, so in a model with routers the first layer's stakes gain this factor, and each next layer's a part of that.
constexpr float sink_path_gain = 7, sink_path_decay = 0.25F;
// A vocabulary's fine plane grows in this many steps.
constexpr uint32_t table_steps = 32;

// The share of a row's energy that is still error after a plane. An unbiased coarse plane leaves more than its code.
float error_after(codes::Code code) {
  const float error = codes::codebooks[code].error;
  return error / (1 - error);
}

float stored_error(Precision precision) { return error_after(fine_code(precision).value_or(coarse_code(precision))); }

// In one use, for one weight.
struct RowCost {
  float error = 0;
  float bits_read = 0;
};

// A plane is read when the error that it removes outweighs its bits.
RowCost cost_of_row(Precision precision, float energy, const EnergySpread& spread, float lambda) {
  RowCost cost{.error = energy};
  float left = 1;
  for (const std::optional<codes::Code> code : {std::optional(coarse_code(precision)), fine_code(precision)}) {
    if (!code) break;
    const auto bits = static_cast<float>(codes::bits_of(*code));
    const float removed = left - error_after(*code);
    const EnergySpread::Shares skipped = spread.below(lambda * bits / removed / energy);
    cost.error -= energy * removed * (1 - skipped.energy);
    cost.bits_read += bits * (1 - skipped.uses);
    left -= removed;
  }
  return cost;
}

// One for each product of each layer, so that experts do not outvote the rest.
float median_stake(const ModelConfig& config, const Survey& survey) {
  std::vector<float> stakes;
  for (const LayerSpec& layer : config.specs) {
    for (const ProductSpec& product : layer.products) stakes.push_back(survey.matrix(product, 0).stake);
  }
  return median(stakes);
}

// One for each of the product's matrices, in units of `usual`.
std::vector<float> relative_stakes(const ProductSpec& product, const Survey& survey, float usual) {
  std::vector<float> stakes(product.matrices);
  for (size_t expert = 0; expert < stakes.size(); ++expert)
    stakes[expert] = std::min(survey.matrix(product, expert).stake / usual, 1e6F);
  const float typical = median(stakes);
  for (float& stake : stakes) stake = least_stake + std::lerp(stake, typical, stake_shrinkage);
  return stakes;
}

float sink_path_factor(const ModelConfig& config, size_t layer) {
  return config.has_router() ? 1 + sink_path_gain * std::pow(sink_path_decay, static_cast<float>(layer)) : 1;
}

std::vector<float> means_of_runs(std::span<const float> energies, float factor) {
  std::vector<float> means;
  for (size_t first = 0; first < energies.size(); first += codes::run_step) {
    const std::span run = energies.subspan(first, std::min<size_t>(codes::run_step, energies.size() - first));
    means.push_back(std::max(factor * std::reduce(run.begin(), run.end()) / static_cast<float>(run.size()), 1e-20F));
  }
  return means;
}

double weights_in(const PackedVocabulary::Header& table) {
  return static_cast<double>(table.tokens * padded_length(table.width));
}

uint32_t tokens_in_steps(uint64_t tokens, uint32_t steps) {
  return static_cast<uint32_t>(tokens * steps / table_steps);
}

std::vector<double> shares_of_rarest(std::span<const float> shares) {
  std::vector<float> rising(shares.begin(), shares.end());
  std::ranges::sort(rising);
  const double all = std::reduce(rising.begin(), rising.end(), 0.0);
  std::vector<double> sums;
  sums.reserve(table_steps);
  for (uint32_t step = 0; step < table_steps; ++step)
    sums.push_back(std::reduce(rising.begin(), rising.begin() + tokens_in_steps(rising.size(), step), 0.0) / all);
  return sums;
}

}  // namespace

Allocator::Allocator(cpu::Team& team, const ModelConfig& config, const Survey& survey)
    : team_(team),
      config_(config),
      products_(config.layers),
      active_share_(static_cast<double>(config.active_layer_weights()) / static_cast<double>(config.layer_weights())) {
  const float usual = std::max(median_stake(config, survey), 1e-30F);
  error_kl_ = usual * survey.stake_kl();
  for (const LayerSpec& layer : config.specs) {
    for (const ProductSpec& spec : layer.products) {
      Product& product = products_[layer.index].emplace_back(Product{survey.matrix(spec, 0).spread});
      const float mean_frequency = static_cast<float>(spec.uses_per_token) / static_cast<float>(spec.matrices);
      const std::vector<float> stakes = relative_stakes(spec, survey, usual);
      for (size_t expert = 0; expert < spec.matrices; ++expert) {
        const SurveyedMatrix found = survey.matrix(spec, expert);
        const float stake = stakes[expert] * sink_path_factor(config, layer.index);
        PackedMatrix::Header header = packed_view<PackedMatrix>(found.constants).header;
        header.energy_unit /= stake;
        product.experts.push_back({header, means_of_runs(found.energies, stake),
                                   std::lerp(header.use_frequency, mean_frequency, frequency_shrinkage)});
      }
    }
  }
  const auto add_table = [&](const Survey::Table& table, Precision lowest) {
    const PackedVocabulary::Header header = packed_view<PackedVocabulary>(table.constants).header;
    tables_.push_back(
        {header, std::min(table.stake / usual / weights_in(header), 1e20), lowest, shares_of_rarest(table.shares)});
  };
  if (!config.tied_head) add_table(survey.embedding(), Precision::two);
  add_table(survey.head(), PackedVocabulary::lowest_for_head);
}

Allocator::Choice Allocator::choose(const Matrix& matrix, const EnergySpread& spread, const Prices& prices) const {
  const auto lambda = static_cast<float>(prices.read);
  const auto stored_price = static_cast<float>(prices.stored * active_share_ / matrix.frequency);
  const auto weights = static_cast<double>(matrix.frequency * padded_length(matrix.header.outputs));
  Choice choice{matrix.header};
  uint32_t rows[std::size(precisions)] = {}, left = matrix.header.inputs - matrix.header.exact_rows;
  size_t first_open = 0;  // no row has more bits than the one before
  for (const float energy : matrix.energies) {
    RowCost best;
    float least = INFINITY;
    for (size_t i = first_open; i < std::size(precisions); ++i) {
      const RowCost cost = cost_of_row(precisions[i], energy, spread, lambda);
      const float total =
          cost.error + lambda * cost.bits_read + stored_price * static_cast<float>(bits_of(precisions[i]));
      if (total >= least) continue;
      least = total;
      best = cost;
      first_open = i;
    }
    const uint32_t count = std::min(left, codes::run_step);
    left -= count;
    rows[first_open] += count;
    choice.error += weights * count * best.error;
    choice.bits_read += weights * count * best.bits_read;
  }
  choice.header.set_rows(rows);
  return choice;
}

Allocator::TableChoice Allocator::choose(const Table& table, const Prices& prices) const {
  std::vector<TableChoice> choices;
  for (const Precision precision : std::span(precisions, static_cast<size_t>(table.lowest) + 1)) {
    for (uint32_t step = 0; step < (fine_code(precision) ? table_steps : 1); ++step) {
      const double error = std::lerp(stored_error(precision), stored_error(Precision::four), table.rare_shares[step]);
      choices.push_back(
          {{table.header.tokens, table.header.width, precision, tokens_in_steps(table.header.tokens, step)},
           table.energy * weights_in(table.header) * error});
    }
  }
  return std::ranges::min(choices, {}, [&](const TableChoice& choice) {
    return choice.error + prices.vocabulary * active_share_ * 8 * static_cast<double>(section_size(choice.header));
  });
}

PackedMatrix::Header Allocator::header(const ProductSpec& product, size_t expert, const Prices& prices) const {
  const Product& found = products_[product.layer][product];
  return choose(found.experts[expert], *found.spread, prices).header;
}

TrialForecast Allocator::forecast(const Prices& prices) const {
  std::vector<TrialForecast> layers(products_.size());
  team_.run(layers.size(), [&](size_t layer, size_t /*thread*/) {
    TrialForecast sum;
    for (const Product& product : products_[layer]) {
      for (const Matrix& matrix : product.experts) {
        const Choice choice = choose(matrix, *product.spread, prices);
        sum.kl += choice.error;
        if (product.displaced) continue;
        sum.bits_read += choice.bits_read;
        sum.bytes += ContainerWriter::stored_size(section_size(choice.header));
      }
    }
    layers[layer] = sum;
  });
  TrialForecast all;
  for (const TrialForecast& layer : layers)
    all = {all.kl + layer.kl, all.bits_read + layer.bits_read, all.bytes + layer.bytes};
  for (const Table& table : tables_) {
    const TableChoice choice = choose(table, prices);
    all.kl += choice.error;
    all.bytes += ContainerWriter::stored_size(section_size(choice.header));
  }
  return {all.kl * error_kl_, all.bits_read / static_cast<double>(config_.active_layer_weights()), all.bytes};
}

}  // namespace hotrow
