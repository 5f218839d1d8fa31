#include "tests/support/split_checks.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "gpu/model/footprint.h"
#include "predictor/selection/row_reads.h"
#include "runtime/decoder/decoder.h"
#include "runtime/loading/packed_file.h"
#include "scheduler/observe/comparison.h"

namespace hotrow::test {
namespace {

// Follows one batch at a time.
class PriceObserver final : public ProductObserver {
 public:
  PriceObserver(const Model& model, const Placement& placement)
      : demand(model), budget(model, placement), model_(model), placement_(placement) {}

  void observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) override {
    const PackedMatrix& matrix = model_.packed(product, expert);
    const bool missed = placement_.layers[product.layer].rows[product][expert].coarse == 0;
    for (const MatrixUse& use : uses)
      (missed ? cpu_bytes : gpu_bytes) +=
          static_cast<double>(matrix.fixed_bytes()) + bytes_selected(model_, matrix, {}, use);
    if (product.routed) (missed ? misses : hits) += static_cast<double>(uses.size());
  }
  void observe_outputs(const ProductSpec& product, const Handover& handover) override {
    if (!product.routed || product.to != Port::neurons) return;
    demand.observe(product.layer, handover.choices.first(tokens * product.uses_per_token));
    budget.observe(product.layer, handover.choices.first(tokens * product.uses_per_token));
  }

  size_t tokens = 0;  // in the batch
  ExpertDemand demand;
  SkipBudget budget;
  double cpu_bytes = 0, gpu_bytes = 0, hits = 0, misses = 0;

 private:
  const Model& model_;
  const Placement& placement_;
};

}  // namespace

Placement place_experts(const Model& model, size_t context, size_t frames) {
  Placement placement = place_share(model, context, 1);
  for (const LayerSpec& layer : model.config.specs) {
    LayerPlacement& placed = placement.layers[layer.index];
    const auto frequency = [&](size_t expert) { return use_frequency(model.matrices(layer.down())[expert]); };
    std::ranges::stable_sort(placed.frames, std::greater(), frequency);
    for (; placed.frames.size() > frames; placed.frames.pop_back())
      placed.set_resident(model, layer.index, placed.frames.back(), false);
  }
  return placement;
}

Placement place_share(const Model& model, size_t context, double share, const CostModel& costs) {
  const auto weights =
      static_cast<uint64_t>(share * static_cast<double>(model.packing ? packed_file_size(model) : model.file_bytes()));
  return plan_split(model, {{context}, share < 1 ? least_budget(model) + weights : uint64_t{1} << 40}, costs)
      .value()
      .placement;
}

Placement random_placement(const Model& model, size_t context, unsigned seed) {
  std::mt19937 random(seed);
  const auto some_of = [&](size_t rows) {
    return static_cast<uint32_t>(
        std::array<size_t, 4>{0, rows, random() % (rows + 1), random() % (rows + 1)}[random() % 4]);
  };
  Placement placement{{context}, context, random() % model.config.layers, random() % 2 == 0};
  for (const Layer& layer : model.layers) placement.layers.push_back(LayerPlacement::on_cpu(layer));
  for (size_t index = placement.first_gpu_layer; index < model.config.layers; ++index) {
    const Layer& layer = model.layers[index];
    const LayerSpec& spec = model.config.specs[index];
    LayerPlacement& placed = placement.layers[index];
    placed.attention_on_gpu = random() % 2 == 0;
    if (const auto source = spec.attention().cache_source)
      placed.attention_on_gpu = placement.layers[*source].attention_on_gpu;
    for (const ProductSpec& product : spec.products) {
      if (product.routed || layer.matrices[product].empty()) continue;
      const RowSplit all = RowSplit::all_of(layer.matrices[product].front());
      placed.rows[product].front() = {some_of(all.coarse), some_of(all.fine)};
    }
    for (uint32_t expert = 0; spec.has_router() && !layer.neurons && expert < spec.router().experts; ++expert) {
      if (random() % 2 == 0) continue;
      placed.frames.push_back(expert);
      placed.set_resident(model, index, expert, true);
    }
    if (!layer.neurons) continue;
    placed.neurons.resize(spec.all_neurons());
    std::iota(placed.neurons.begin(), placed.neurons.end(), 0);
    std::shuffle(placed.neurons.begin(), placed.neurons.end(), random);
    placed.neurons.resize(some_of(spec.all_neurons()));
  }
  return placement;
}

double bytes_selected(const Model& model, const PackedMatrix& matrix, RowSplit split, const MatrixUse& use) {
  size_t bytes = 0;
  for_each_row_read(matrix, model.packing->lambda, use, [&](const RowRead& read) {
    if (read.coarse && read.row >= split.coarse) bytes += matrix.rows_from(codes::coarse, read.row).row_bytes;
    if (read.fine && read.row >= split.fine) bytes += matrix.rows_from(codes::fine, read.row).row_bytes;
  });
  return static_cast<double>(bytes);
}

double replayed_divergence(cpu::Team& team, const Model& model, SplitBackend& split, std::span<const Token> tokens) {
  cpu::Device cpu(team, model, split.context(), 1);
  TokenChoices choices(model);
  cpu.set_observer(&choices);
  split.follow_choices(&choices);
  Decoder reference(model.config, cpu), replayed(model.config, split);
  Comparison total;
  for (const Token token : tokens) {
    const std::span<const float> expected = reference.decode(token);
    total += compare_logits(team, expected, replayed.decode(token), model.config.vocabulary);
  }
  split.follow_choices(nullptr);
  return total.mean_kl();
}

ExpertOutcome simulate_experts(const Model& model, std::span<const ExpertChoice> trace, size_t frames, bool moving) {
  constexpr CostModel costs;
  constexpr double copy_bytes_per_second = 12e9, pcie_bytes_per_second = 25e9;
  const ModelConfig& config = model.config;
  const auto bytes = static_cast<double>(gpu::footprint::frame(model, 0));
  const size_t tokens = trace.size() / config.layers / config.most_experts_used();
  Placement placement = place_experts(model, 1, frames);
  ExpertDemand demand(model);
  std::span<const ExpertMove> in_transit;
  double hits = 0, moves = 0, seconds = 0;
  for (size_t token = 0; token < tokens; ++token) {
    for (size_t layer = 0; layer < config.layers; ++layer) {
      const auto chosen =
          trace.subspan((token * config.layers + layer) * config.most_experts_used(), config.most_experts_used());
      const std::vector<uint32_t>& resident = placement.layers[layer].frames;
      const auto found =
          static_cast<double>(std::count_if(chosen.begin(), chosen.end(), [&](const ExpertChoice& choice) {
            const auto arriving = [&](const ExpertMove& move) {
              return move.layer == layer && move.expert == choice.expert;
            };
            return std::ranges::find(resident, choice.expert) != resident.end() &&
                   std::ranges::none_of(in_transit, arriving);
          }));
      hits += found;
      seconds += bytes * std::max((static_cast<double>(chosen.size()) - found) / costs.cpu_bytes_per_second,
                                  found / costs.gpu_bytes_per_second);
      demand.observe(layer, chosen);
    }
    const size_t phase = (token + 1) % ExpertDemand::round_tokens;
    if (phase == ExpertDemand::transit_tokens) in_transit = {};
    if (phase != 0 || !moving) continue;
    in_transit = demand.plan(placement);
    for (const ExpertMove& move : in_transit) placement.layers[move.layer].frames[move.frame] = move.expert;
    moves += static_cast<double>(in_transit.size());
  }
  seconds += moves * bytes * (1 / copy_bytes_per_second + 1 / pcie_bytes_per_second);
  return {hits / static_cast<double>(trace.size()), moves / static_cast<double>(tokens),
          seconds / static_cast<double>(tokens)};
}

PricedOutcome replay_prices(cpu::Team& team, const Model& model, Placement placement, std::span<const Token> tokens,
                            std::span<const float> reference) {
  constexpr size_t round = ExpertDemand::round_tokens, transit = ExpertDemand::transit_tokens;
  const size_t context = placement.capacity.context, size = model.config.vocabulary;
  cpu::Device device(team, model, context, round);
  PriceObserver seen(model, placement);
  device.set_observer(&seen);
  device.follow_prices(&placement);
  std::vector<float> logits(round * size);
  std::span<const ExpertMove> moves;
  Comparison total;
  for (size_t first = 0; first < tokens.size(); first += seen.tokens) {
    const bool in_transit = first % round == 0, is_scored = first % context >= context - scored_tokens(context);
    seen.tokens = std::min(tokens.size() - first, in_transit ? transit : round - transit);
    const std::span scored = std::span(logits).first(is_scored ? seen.tokens * size : 0);
    device.run({.tokens = tokens.subspan(first, seen.tokens), .position = first % context, .logits = scored});
    total += compare_logits(team, reference.subspan(first * size, scored.size()), scored, size);
    if (placement.prices.rule == DevicePrices::by_device) placement.prices.cpu = seen.budget.cpu_price();
    if (!in_transit) moves = seen.demand.plan(placement);
    for (const ExpertMove& move : moves) {
      LayerPlacement& placed = placement.layers[move.layer];
      placed.set_resident(model, move.layer, std::exchange(placed.frames[move.frame], move.expert), in_transit);
      if (in_transit) seen.cpu_bytes += static_cast<double>(gpu::footprint::frame(model, move.layer));
    }
  }
  const auto count = static_cast<double>(tokens.size());
  return {total.mean_kl(), seen.cpu_bytes / count, seen.gpu_bytes / count, seen.misses / (seen.hits + seen.misses)};
}

}  // namespace hotrow::test
