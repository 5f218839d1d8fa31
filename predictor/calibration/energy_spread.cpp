#include "predictor/calibration/energy_spread.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace hotrow {

// A float's bits are a piecewise linear logarithm.
float EnergySpread::position_of(float ratio) {
  const float within = std::clamp(std::isnan(ratio) ? 0 : ratio, 0x1p-16F, 0x1.fp11F);
  return static_cast<float>(std::bit_cast<uint32_t>(within) - std::bit_cast<uint32_t>(0x1p-16F)) * 0x1p-22F;
}

void EnergySpread::add(const PackedMatrix& matrix, const InputSamples& samples, std::span<const float> energies) {
  constexpr size_t use_stride = 11;
  std::vector<float> means(matrix.rows()), factors(matrix.rows());
  for (size_t row = 0; row < matrix.rows(); ++row) {
    means[row] = to_float(matrix.row_mean[row]);
    factors[row] = energies[row] > 0 ? to_float(matrix.row_scale[row]) / std::sqrt(energies[row]) : 0;
  }
  for (size_t use = 0; use < samples.uses(); use += use_stride) {
    if (samples.sinks[use]) continue;
    const float* x = &samples.inputs[use * matrix.header.inputs];
    std::array<Shares, bins> own{};  // a float could not count all the uses one by one
    for (size_t row = 0; row < matrix.rows(); ++row) {
      const float size = (x[matrix.row_input[row]] - means[row]) * factors[row] * samples.weights[use];
      Shares& bin = own[static_cast<size_t>(position_of(size * size))];
      bin.uses += 1;
      bin.energy += std::min(size * size, 1e9F);
    }
    for (size_t bin = 0; bin < bins; ++bin) {
      below_[bin + 1].uses += own[bin].uses;
      below_[bin + 1].energy += own[bin].energy;
    }
  }
}

void EnergySpread::accumulate() {
  for (size_t bin = 0; bin < bins; ++bin)
    below_[bin + 1] = {below_[bin].uses + below_[bin + 1].uses, below_[bin].energy + below_[bin + 1].energy};
  const Shares all = below_.back();
  if (!(all.energy > 0)) return below_.fill({});  // nothing is known, so no use is taken to skip a row
  mean_ = all.energy / all.uses;
  for (Shares& shares : below_) shares = {shares.uses / all.uses, shares.energy / all.energy};
}

EnergySpread::Shares EnergySpread::below(float ratio) const {
  const float position = position_of(ratio * mean_);
  const auto bin = static_cast<size_t>(position);
  const float part = position - static_cast<float>(bin);
  const Shares &low = below_[bin], &high = below_[bin + 1];
  return {low.uses + part * (high.uses - low.uses), low.energy + part * (high.energy - low.energy)};
}

}  // namespace hotrow
