#include "scheduler/packing/search.h"

#include <algorithm>
#include <cmath>

namespace hotrow {
namespace {

constexpr double usual_lambda = 0.008, usual_kl = 0.046;  // for a first guess
constexpr double least_lambda = 1e-6, greatest_lambda = 0.3;
constexpr double close_enough = 0.95;     // of the KL
constexpr double near_best_speed = 1.02;  // in bits read
// A smaller file may not cost reads beyond this, where decoding would lose its lead over a Q4_K_M file.
constexpr double competitive_bits = 4.15;
// Typical slopes against ln(λ), for a first step: of ln(KL), and of the bits read.
constexpr double kl_slope = 0.75, bits_slope = -0.85;
constexpr double least_slope = 0.15;

// KL is noisy, so a flat stretch does not prove that the budget is out of reach: reading every row does.
// Returns `missed` if it is, and otherwise the best that bisection finds below it.
Trial search_below(Measure measure, const Trial& missed, double kl) {
  Trial best = measure(missed.fine_share, least_lambda);
  if (best.kl > kl) return missed;
  double too_high = missed.lambda;
  for (int step = 0; step < 4; ++step) {
    const Trial trial = measure(missed.fine_share, std::sqrt(best.lambda * too_high));
    if (trial.kl <= kl) {
      best = trial;
    } else {
      too_high = trial.lambda;
    }
  }
  return best;
}

}  // namespace

Trial search_threshold(Measure measure, double fine_share, double kl) {
  std::optional<Trial> best;
  const double guess = usual_lambda * std::pow(kl / usual_kl, 1 / kl_slope);
  Trial trial =
      measure(fine_share, std::clamp(guess * std::sqrt(std::max(fine_share, 0.1)), least_lambda, greatest_lambda));
  Trial anchor = trial;  // what the slope is measured from
  double slope = kl_slope;
  for (int step = 0;; ++step) {
    if (trial.kl <= kl && (!best || trial.lambda > best->lambda)) best = trial;
    if (best && (best->kl >= close_enough * kl || best->lambda >= greatest_lambda || step >= 4)) return *best;
    if (!best && (trial.lambda <= least_lambda || step >= 8)) return search_below(measure, trial, kl);

    const double change =
        std::log((1 + close_enough) / 2 * kl / std::max(trial.kl, 1e-12)) / std::max(slope, least_slope);
    const double lambda =
        std::clamp(trial.lambda * std::exp(std::clamp(change, -1.2, 2.5)), least_lambda, greatest_lambda);
    trial = measure(fine_share, lambda);
    // Over a short distance, noise would swamp the slope.
    const double distance = std::log(trial.lambda / anchor.lambda);
    if (std::fabs(distance) < 0.5 || trial.kl <= 0 || anchor.kl <= 0) continue;
    slope = std::log(trial.kl / anchor.kl) / distance;
    // Once KL has stopped falling, what is left is the error of the stored rows, and the reads since were waste.
    if (!best && trial.kl > kl && slope < least_slope) return search_below(measure, anchor, kl);
    anchor = trial;
  }
}

Trial search_both(Measure measure, double kl) {
  Trial best = search_threshold(measure, 1, kl);
  if (best.kl > kl) return best;
  const double allowed_bits = std::clamp(competitive_bits, best.bits_read, best.bits_read * near_best_speed);
  double too_small = 0;
  for (int round = 0; round < 3; ++round) {
    const double share = (too_small + best.fine_share) / 2;
    Trial trial = measure(share, best.lambda);
    // Fewer fine rows save reads too. Spend them, and the allowance, on a lower λ.
    if (trial.kl > kl && trial.bits_read < allowed_bits) {
      const double change = 0.9 * (allowed_bits - trial.bits_read) / bits_slope;
      const bool promising = trial.kl * std::exp(kl_slope * change) <= kl;
      if (promising) trial = measure(share, trial.lambda * std::exp(change));
    }
    if (trial.kl <= kl && trial.bits_read <= allowed_bits) {
      best = trial;
    } else {
      too_small = share;
    }
  }
  return best;
}

}  // namespace hotrow
