#pragma once

#include <vector>

#include "predictor/placement/placement.h"
#include "runtime/base/function_ref.h"

namespace hotrow {

// Part of a pack's KL comes from the rows that tokens skip. Rows that the card reads in full give their share of that
// to the CPU, whose bytes cost far more. A row's share is taken to be that of its skipped bytes.
class SkipBudget {
 public:
  // `model` is a pack. Both must outlive this.
  SkipBudget(const Model& model, const Placement& placement);

  // Follows how often the CPU has a chosen expert. `choices` is [tokens, experts_used].
  void observe(size_t layer, std::span<const ExpertChoice> choices);
  // The factor on λ that uses up the budget, under the placement's rule and nudge.
  float cpu_price() const;

 private:
  struct MovingExperts {
    double skipped = 0;  // bytes for each token
    double misses = 0;   // the share of the recent uses
  };

  const Model& model_;
  const Placement& placement_;
  double skipped_ = 0;                 // bytes for each token, at the pack's λ
  double still_skipped_ = 0;           // those of them that are not read in full, moving experts aside
  std::vector<MovingExperts> moving_;  // [layers]
};

// The nudge that is worth its part of the budget, in a pack whose KL is `kl`, or `full_kl` with every row read.
// `nudged_kl` measures the pack under one larger nudge.
float affordable_nudge(double kl, double full_kl, FunctionRef<double(float nudge)> nudged_kl);

}  // namespace hotrow
