#pragma once

#include <array>

#include "predictor/calibration/calibration.h"

namespace hotrow {

// How a row's squared coefficient varies from use to use, over that row's mean. It tells what a threshold will skip.
class EnergySpread {
 public:
  struct Shares {
    float uses = 0;
    float energy = 0;
  };

  // `energies` is [rows]: each one's mean, in any unit. Sinks are left out.
  void add(const PackedMatrix& matrix, const InputSamples& samples, std::span<const float> energies);
  // Ends the adding.
  void accumulate();

  // Of the uses in which the energy is under `ratio` times the mean.
  Shares below(float ratio) const;

 private:
  static constexpr size_t bins = 56;  // two for each octave, from 2^-16
  static float position_of(float ratio);

  std::array<Shares, bins + 1> below_{};  // until accumulate(), element i + 1 has bin i alone
  float mean_ = 1;
};

}  // namespace hotrow
