#pragma once

#include "scheduler/packing/draft.h"
#include "scheduler/packing/search.h"

namespace hotrow {

// Scores settings of a draft against its source, on text that calibration did not see.
class DraftScorer {
 public:
  // `reference` has been through the source's layers. Trials are remembered in `folder`, for a resumed search.
  DraftScorer(cpu::Team& team, const Model& source, Draft& draft, Passages& reference, const Path& folder);

  // Leaves the draft at these settings.
  Trial measure(double fine_share, double lambda);

  // Both go by the draft's present settings.
  double prefill_kl();
  void observe(ProductObserver& observer);

 private:
  void run_layers(Reading reading);
  double mean_divergence();

  cpu::Team& team_;
  Draft& draft_;
  Passages& reference_;
  Passages scored_;
  cpu::Device exact_;
  cpu::Device packed_;
  Path trials_file_;
  std::vector<Trial> trials_;
};

}  // namespace hotrow
