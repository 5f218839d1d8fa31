#pragma once

#include "scheduler/packing/predictors.h"
#include "scheduler/packing/scorer.h"
#include "scheduler/packing/size_limit.h"

namespace hotrow {

// Turns the user's options into a goal, and searches a draft's prices for it.
class Tuner {
 public:
  // `budget` is --max-kl, or what Q4_K_M costs.
  Tuner(Draft& draft, DraftScorer& scorer, const PackOptions& options, double budget, Reporter& reporter);

  // Each leaves the draft at the prices that it returns. The first throws Unattainable if the options cannot be met.
  Trial choose_prices();
  Trial choose_predictors(Predictors& predictors, const Trial& plain);

  // For the draft without its predictors: says what a smaller file would cost, if `chosen` will not fit the machine or
  // would just spill off its card.
  void advise_on_size(const Trial& plain, uint64_t bytes) const;

  // What the pack may measure.
  double aim() const { return goal_.kl; }
  uint64_t most_bytes() const { return goal_.bytes; }

 private:
  std::optional<Trial> search();  // nothing if no pack is small enough
  Trial choose_default(SizeLimit limit);
  void encode(const Prices& prices);

  Draft& draft_;
  DraftScorer& scorer_;
  const PackOptions& options_;
  double budget_;
  Reporter& reporter_;
  Goal goal_;
  size_t trials_ = 0;
};

}  // namespace hotrow
