#pragma once

#include "scheduler/packing/draft.h"
#include "scheduler/packing/search.h"

namespace hotrow {

// Neuron predictors for a draft's ReLU layers, and the choice of which ones it keeps.
class Predictors {
 public:
  // Fits each layer against the draft's present settings, unless `folder` has that work. `most_bytes` limits the file.
  Predictors(cpu::Team& team, const Model& source, Draft& draft, Passages calibration, Passages held_out,
             uint64_t most_bytes, const Path& folder, Reporter& reporter);

  // Leaves in the draft those that let the whole model read less than `plain` does, within `kl`, and returns the
  // settings. `search` finds those for the draft as it stands, or nothing if it is too large.
  Trial choose(const Trial& plain, double kl, FunctionRef<std::optional<Trial>()> search);

  // Takes the chosen ones out of the draft, or puts them back.
  void apply(bool in_use);

  const std::vector<PredictorScore>& scores() const { return scores_; }

 private:
  struct Fitted {
    PredictorScore score;
    Container file;
  };

  Draft& draft_;
  std::vector<PredictorScore> scores_;
  std::vector<Fitted> fitted_;  // those that save reads, the best first
  size_t chosen_ = 0;           // of those
};

}  // namespace hotrow
