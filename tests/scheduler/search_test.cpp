#include "scheduler/packing/search.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

namespace hotrow::test {
namespace {

// A made-up model. KL is the error of the stored rows plus that of skipping; reads fall with λ and with fewer fine
// rows.
struct Curve {
  double floor = 0.005;
  double missing_fine = 0.02;  // added with no fine rows
  double skipping = 0.03;      // added at λ = 0.003
  mutable size_t trials = 0;

  Trial operator()(double share, double lambda) const {
    ++trials;
    const double kl = floor + missing_fine * std::pow(1 - share, 3) + skipping * std::pow(lambda / 0.003, 0.8);
    const double bits = 4 - 0.85 * std::log(lambda / 0.003) - 0.4 * std::pow(1 - share, 2);
    return {share, lambda, kl, std::clamp(bits, 0.5, 8.0)};
  }
};

TEST_CASE("the threshold search ends just under the budget, in few trials") {
  for (const double skipping : {0.003, 0.03, 0.3}) {
    for (const double budget : {0.02, 0.045, 0.1}) {
      INFO("skipping costs ", skipping, ", budget ", budget);
      const Curve curve{.skipping = skipping};
      const Trial found = search_threshold(curve, 0.8, budget);
      CHECK(found.fine_share == 0.8);
      CHECK(found.kl <= budget);
      CHECK(found.kl > 0.85 * budget);
      CHECK(curve.trials <= 9);
    }
  }
}

TEST_CASE("a budget under the stored rows' own error ends the search near that error") {
  for (const bool both : {false, true}) {
    const Curve curve{.floor = 0.06};
    const Trial found = both ? search_both(curve, 0.045) : search_threshold(curve, 1, 0.045);
    CHECK(found.kl < 0.075);
    CHECK(found.bits_read < 8);
    CHECK(found.fine_share == 1);
    CHECK(curve.trials <= 9);
  }
}

TEST_CASE("a budget that is only just out of reach does not buy reads that gain nothing") {
  const Curve curve{.floor = 0.052, .skipping = 0.004};
  const Trial found = search_threshold(curve, 1, 0.045);
  CHECK(found.lambda > 0.002);
  CHECK(curve.trials <= 4);
}

TEST_CASE("a flat stretch of the curve does not hide a budget that can be met") {
  const auto stepped = [](double share, double lambda) { return Trial{share, lambda, lambda > 2e-4 ? 0.06 : 0.03, 5}; };
  const Trial found = search_threshold(stepped, 1, 0.045);
  CHECK(found.kl <= 0.045);
  CHECK(found.lambda > 1e-4);
}

TEST_CASE("a model that nothing harms ends the search at a finite threshold") {
  const Curve curve{0, 0, 0};
  const Trial found = search_both(curve, 0.045);
  CHECK(found.lambda > 0.03);
  CHECK(found.lambda < 1);
  CHECK(found.fine_share <= 0.25);
}

TEST_CASE("fine rows are dropped only as far as the budget and the speed allow") {
  double previous_share = 0;
  for (const double missing_fine : {0.001, 0.1, 100.0}) {
    CAPTURE(missing_fine);
    const Curve curve{.missing_fine = missing_fine};
    const Trial found = search_both(curve, 0.045);
    CHECK(found.kl <= 0.045);
    CHECK(found.bits_read <= 1.05 * search_threshold(curve, 1, 0.045).bits_read);
    CHECK(found.fine_share > previous_share);
    previous_share = found.fine_share;
  }
}

}  // namespace
}  // namespace hotrow::test
