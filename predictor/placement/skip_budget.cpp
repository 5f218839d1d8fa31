#include "predictor/placement/skip_budget.h"

#include <algorithm>
#include <cmath>

namespace hotrow {
namespace {

// The energy under a threshold grows with its cube at most, if small coefficients are no rarer than larger ones. That
// is λ^1.5, where Granite measures λ^1.2.
constexpr double error_exponent = 1.5;
constexpr double greatest_price = 4;  // further on, too few bytes are saved for the error
constexpr double nudge_share = 0.15;  // of the budget
constexpr double miss_decay = 0.99;   // for each token

// In one token, of the rows that `read_in_full` does not count.
double skipped_bytes(const PackedMatrix& matrix, RowSplit read_in_full) {
  double bytes = 0;
  for (const codes::Plane plane : {codes::coarse, codes::fine}) {
    const size_t first = read_in_full.of(plane), end = matrix.runs().rows(plane);
    bytes += static_cast<double>(matrix.plane_rows(plane, first, end).size()) - matrix.reads(plane, first, end);
  }
  return matrix.header.use_frequency * bytes;
}

}  // namespace

SkipBudget::SkipBudget(const Model& model, const Placement& placement)
    : model_(model), placement_(placement), moving_(model.layers.size()) {
  for (const LayerSpec& spec : model.config.specs) {
    const LayerPlacement& placed = placement.layers[spec.index];
    for (const ProductSpec& product : spec.products) {
      const bool in_full = placement.prices.on_gpu(product) == 0;
      for (size_t expert = 0; expert < model.matrices(product).size(); ++expert) {
        const PackedMatrix& matrix = model.packed(product, expert);
        const double all = skipped_bytes(matrix, {});
        skipped_ += all;
        if (in_full && product.routed && placed.moves_experts(spec)) {
          moving_[spec.index].skipped += all;
        } else {
          still_skipped_ += in_full ? skipped_bytes(matrix, placed.rows[product][expert]) : all;
        }
      }
    }
    // Until tokens show otherwise, the residents are no more wanted than the rest.
    if (placed.moves_experts(spec))
      moving_[spec.index].misses = 1 - static_cast<double>(placed.frames.size()) / spec.router().experts;
  }
}

void SkipBudget::observe(size_t layer, std::span<const ExpertChoice> choices) {
  const LayerSpec& spec = model_.config.specs[layer];
  const size_t used = spec.router().used;
  const auto is_missed = [&](ExpertChoice choice) {
    return !placement_.layers[layer].is_resident(spec, choice.expert);
  };
  for (; !choices.empty(); choices = choices.subspan(used)) {
    const auto missed = static_cast<double>(std::ranges::count_if(choices.first(used), is_missed));
    moving_[layer].misses = std::lerp(missed / static_cast<double>(used), moving_[layer].misses, miss_decay);
  }
}

float SkipBudget::cpu_price() const {
  double on_cpu = still_skipped_;
  for (const MovingExperts& layer : moving_) on_cpu += layer.skipped * layer.misses;
  if (on_cpu <= 0) return 1;
  const double budget = skipped_ * (placement_.prices.nudge > 0 ? 1 - nudge_share : 1);
  const double growth = budget / on_cpu;
  // Below 1, which pays for a nudge, the safe side is the other one.
  return static_cast<float>(std::min({growth, std::pow(growth, 1 / error_exponent), greatest_price}));
}

// A pack's own errors already tip the routers' near ties, by an amount that grows with the root of its KL. Up to about
// that size, a nudge costs its square.
float affordable_nudge(double kl, double full_kl, FunctionRef<double(float)> nudged_kl) {
  const double skipping_kl = kl - full_kl, trial = std::min(1.5 * std::sqrt(kl), 1.0);
  if (skipping_kl <= 0) return 0;
  const double trial_kl = std::max(nudged_kl(static_cast<float>(trial)) - kl, skipping_kl);  // less may be noise
  return static_cast<float>(trial * std::sqrt(nudge_share * skipping_kl / trial_kl));
}

}  // namespace hotrow
