#pragma once

#include "scheduler/packing/draft.h"

namespace hotrow {

// The mean KL between two copies of a text, each of which has been through the layers of its device's model.
double mean_divergence(Passages& expected, cpu::Device& exact, Passages& actual, cpu::Device& device);

// Scores settings of a draft against its source, on text that calibration did not see.
class DraftScorer {
 public:
  // `reference` has been through the source's layers. Trials are remembered in `folder`, for a resumed search.
  DraftScorer(cpu::Team& team, const Model& source, const Draft& draft, Passages& reference, const Path& folder);

  // What an earlier measure() gave at these prices, with the draft's present predictors.
  std::optional<Trial> recall(const Prices& prices) const;

  // These go by the draft as it is, which is at `prices`.
  Trial measure(const Prices& prices);
  double prefill_kl();
  double nudged_kl(float nudge);  // for every other expert, since no residency changes more choices
  void observe(ProductObserver& observer);

 private:
  struct KnownTrial {
    uint64_t predictors;  // a hash of those that the draft had
    Trial trial;
  };

  void run_layers(Reading reading);

  const Draft& draft_;
  Passages& reference_;
  Passages scored_;
  cpu::Device exact_;
  cpu::Device packed_;
  Path trials_file_;
  std::vector<KnownTrial> trials_;
};

}  // namespace hotrow
