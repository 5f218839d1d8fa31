#include "predictor/calibration/calibration.h"

#include <doctest/doctest.h>

namespace hotrow::test {

TEST_CASE("an input's mean leaves out sinks, and is zero without centring") {
  const InputSamples samples{{1, 3, 1000}, {1, 1, 1}, {false, false, true}};
  CHECK(input_statistics({&samples, 1}, 1, true)[0].mean[0] == 2);
  CHECK(input_statistics({&samples, 1}, 1, false)[0].mean[0] == 0);
}

TEST_CASE("energy goes with the squared distance from the mean") {
  const InputSamples samples{{9, -3, 11, 3}, {1, 1}, {false, false}};
  const std::vector<float> energy = input_statistics({&samples, 1}, 2, true)[0].energy;
  CHECK(energy[1] == doctest::Approx(9 * energy[0]));
  CHECK(energy[0] > 0);
}

TEST_CASE("an expert that calibration never reached takes the layer's statistics") {
  const InputSamples experts[] = {{{1, 3}, {1, 1}, {false, false}}, {}};
  const InputStatistics unused = input_statistics(experts, 1, true)[1];
  CHECK(unused.mean[0] == 2);
  CHECK(unused.energy[0] > 0);
}

}  // namespace hotrow::test
