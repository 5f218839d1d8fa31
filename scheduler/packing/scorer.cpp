#include "scheduler/packing/scorer.h"

#include "runtime/base/hash.h"
#include "runtime/loading/packed_file.h"
#include "scheduler/observe/comparison.h"

namespace hotrow {
namespace {

uint64_t hash_of_predictors(const Model& model) {
  uint64_t hash = 0;
  for (const Layer& layer : model.layers) {
    if (!layer.neurons) continue;
    const NeuronFfn& ffn = *layer.neurons;
    hash = hash_bytes(std::as_bytes(std::span(ffn.expand.parts.front().bias)), hash + ffn.neuron_bytes());
    hash = hash_bytes(std::as_bytes(std::span(&ffn.threshold, 1)), hash);
  }
  return hash;
}

}  // namespace

double mean_divergence(Passages& expected, cpu::Device& exact, Passages& actual, cpu::Device& device) {
  const size_t vocabulary = exact.model().config.vocabulary;
  const Buffer<float> expected_logits(Passages::max_tokens * vocabulary), logits(expected_logits.size());
  Comparison total;
  for (size_t passage = 0; passage < actual.size(); ++passage) {
    const size_t size = scored_tokens(actual.length(passage)) * vocabulary;
    expected.predict(exact, passage, expected_logits.span().first(size));
    actual.predict(device, passage, logits.span().first(size));
    total += compare_logits(exact.team(), expected_logits.span().first(size), logits.span().first(size), vocabulary);
  }
  return total.mean_kl();
}

DraftScorer::DraftScorer(cpu::Team& team, const Model& source, const Draft& draft, Passages& reference,
                         const Path& folder)
    : draft_(draft),
      reference_(reference),
      scored_(reference),
      exact_(team, source, Passages::max_tokens, Passages::max_tokens),
      packed_(team, draft.model(), Passages::max_tokens, Passages::max_tokens),
      trials_file_(folder / "trials") {
  if (!exists(trials_file_)) return;
  const Container saved(trials_file_);
  saved.verify(1, true);
  const auto trials = saved.array<KnownTrial>("trials", saved.section("trials").size() / sizeof(KnownTrial));
  trials_.assign(trials.begin(), trials.end());
}

void DraftScorer::run_layers(Reading reading) {
  scored_.embed(packed_);
  for (size_t layer = 0; layer < draft_.model().config.layers; ++layer) scored_.run_layer(packed_, layer, reading);
}

std::optional<Trial> DraftScorer::recall(const Prices& prices) const {
  const uint64_t predictors = hash_of_predictors(draft_.model());
  for (const auto& [known, trial] : trials_) {
    if (known == predictors && trial.prices == prices) return trial;
  }
  return std::nullopt;
}

Trial DraftScorer::measure(const Prices& prices) {
  const ModelConfig& config = draft_.model().config;
  const Traffic before = packed_.traffic();
  run_layers(Reading::selected);
  const Traffic traffic{.tokens = scored_.tokens(), .layer_bytes = (packed_.traffic() - before).layer_bytes};
  const double kl = mean_divergence(reference_, exact_, scored_, packed_);
  trials_.push_back(
      {hash_of_predictors(draft_.model()),
       {{kl, traffic.bits_per_weight(config.active_layer_weights()), packed_file_size(draft_.model())}, prices}});

  ContainerWriter writer(trials_file_);
  writer.add("trials", std::as_bytes(std::span(trials_)));
  writer.finish();
  return trials_.back().trial;
}

double DraftScorer::prefill_kl() {
  run_layers(Reading::every_row);
  return mean_divergence(reference_, exact_, scored_, packed_);
}

double DraftScorer::nudged_kl(float nudge) {
  const Model& model = draft_.model();
  Placement placement{.prices = {.nudge = nudge}};
  for (const LayerSpec& spec : model.config.specs) {
    LayerPlacement& placed = placement.layers.emplace_back(LayerPlacement::on_cpu(model.layers[spec.index]));
    if (!placed.leaves_experts_of(model.layers[spec.index], spec)) continue;
    for (uint32_t expert = 0; expert < spec.router().experts; expert += 2) {
      placed.frames.push_back(expert);
      placed.set_resident(model, spec.index, expert, true);
    }
  }
  packed_.follow_prices(&placement);
  run_layers(Reading::selected);
  packed_.follow_prices(nullptr);
  return mean_divergence(reference_, exact_, scored_, packed_);
}

void DraftScorer::observe(ProductObserver& observer) {
  packed_.set_observer(&observer);
  run_layers(Reading::selected);
  packed_.set_observer(nullptr);
}

}  // namespace hotrow
