#include "predictor/calibration/sensitivity.h"

#include <doctest/doctest.h>

#include <array>

namespace hotrow::test {

TEST_CASE("importance goes with the squared gradient, part by part, and leaves out sinks, whose uses cost more") {
  LayerSpec layer{.width = 4, .ffns = {FfnSpec()}};
  layer.complete();
  Sensitivity sensitivity(layer);
  std::array<float, 8> rows = {1, 3, 10, 10, 100, 0, 0, 0};
  constexpr bool sinks[] = {false, true};
  sensitivity.add(layer.mixer_output(), {{rows.data(), 4}, 2, {}, sinks});
  const std::vector<float> importance = sensitivity.importance(layer.mixer_output(), 0, std::array<size_t, 2>{2, 2});
  CHECK(importance[0] + importance[1] == doctest::Approx(10));
  CHECK(importance[1] > 3 * importance[0]);
  CHECK(importance[2] == doctest::Approx(100));
  const std::vector<float> costs = sensitivity.costs(layer.mixer_output(), 0);
  CHECK(costs[0] == doctest::Approx(1));
  CHECK(costs[1] > 10);
}

TEST_CASE("an expert's importance is for a router weight of 1, and one never reached takes the layer's") {
  LayerSpec layer{.width = 1, .ffns = {{.router = RouterRule{.experts = 2}}}};
  layer.complete();
  Sensitivity sensitivity(layer);
  float row = 1;
  constexpr ExpertChoice choice{0, 0.5F};
  constexpr bool sink = false;
  sensitivity.add(layer.down(), {{&row, 1}, 1, {&choice, 1}, &sink});
  for (const size_t expert : {0, 1})
    CHECK(sensitivity.importance(layer.down(), expert, std::array<size_t, 1>{1})[0] == doctest::Approx(4));
}

}  // namespace hotrow::test
