#include "scheduler/packing/scorer.h"

#include <algorithm>

#include "scheduler/measure/comparison.h"

namespace hotrow {

DraftScorer::DraftScorer(cpu::Team& team, const Model& source, Draft& draft, Passages& reference, const Path& folder)
    : team_(team),
      draft_(draft),
      reference_(reference),
      scored_(reference),
      exact_(team, source, Passages::max_tokens, Passages::max_tokens),
      packed_(team, draft.model(), Passages::max_tokens, Passages::max_tokens),
      trials_file_(folder / "trials") {
  if (!exists(trials_file_)) return;
  const Container saved(trials_file_);
  saved.verify(1, true);
  const std::span<const Trial> trials = saved.array<Trial>("trials", saved.section("trials").size() / sizeof(Trial));
  trials_.assign(trials.begin(), trials.end());
}

void DraftScorer::run_layers(Reading reading) {
  scored_.embed(packed_);
  for (size_t layer = 0; layer < draft_.model().config.layers; ++layer) scored_.run_layer(packed_, layer, reading);
}

double DraftScorer::mean_divergence() {
  const size_t vocabulary = draft_.model().config.vocabulary;
  const Buffer<float> expected(Passages::max_tokens * vocabulary), actual(expected.size());
  Comparison total;
  for (size_t passage = 0; passage < scored_.size(); ++passage) {
    // The first tokens are easier than real use: they are sinks, or attend mostly to sinks.
    const size_t size = (scored_.length(passage) - scored_.length(passage) / 8) * vocabulary;
    reference_.predict(exact_, passage, expected.span().first(size));
    scored_.predict(packed_, passage, actual.span().first(size));
    total += compare_logits(team_, expected.span().first(size), actual.span().first(size), vocabulary);
  }
  return total.mean_kl();
}

Trial DraftScorer::measure(double fine_share, double lambda) {
  draft_.choose(fine_share, static_cast<float>(lambda));
  const auto known = std::find_if(trials_.begin(), trials_.end(), [&](const Trial& trial) {
    return trial.fine_share == fine_share && trial.lambda == lambda;
  });
  if (known != trials_.end()) return *known;

  const ModelConfig& config = draft_.model().config;
  const Traffic before = packed_.traffic();
  run_layers(Reading::selected);
  const Traffic traffic{.tokens = scored_.tokens(), .layer_bytes = (packed_.traffic() - before).layer_bytes};
  trials_.push_back({fine_share, lambda, mean_divergence(), traffic.bits_per_weight(config.active_layer_weights())});

  ContainerWriter writer(trials_file_);
  writer.add("trials", std::as_bytes(std::span(trials_)));
  writer.finish();
  return trials_.back();
}

double DraftScorer::prefill_kl() {
  run_layers(Reading::every_row);
  return mean_divergence();
}

void DraftScorer::observe(ProductObserver& observer) {
  packed_.set_observer(&observer);
  run_layers(Reading::selected);
  packed_.set_observer(nullptr);
}

}  // namespace hotrow
