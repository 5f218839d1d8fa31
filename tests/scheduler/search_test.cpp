#include "scheduler/packing/search.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

namespace hotrow::test {
namespace {

// A made-up model of a million weights. Its KL is the error of the stored rows plus that of skipping. A trial measures
// `floor` more than `factor` times the forecast.
struct Curve {
  double factor = 1.25;
  double floor = 0;
  double vocabulary_bits = 0;  // that the vocabulary loses at once, at a price of 0.001
  mutable size_t trials = 0;

  TrialForecast forecast(const Prices& prices) const {
    const double stored = std::clamp(4.9 - 0.5 * std::log2(prices.stored / 0.001), 2.0, 8.0);
    const double read = std::min(stored, std::max(0.5, 3.4 - 0.5 * std::log2(prices.read / 0.005)));
    const double bits = stored + (prices.vocabulary < 0.001 ? vocabulary_bits : 0);
    return {2.5 * (std::exp2(-2 * read) + std::exp2(-2 * stored)), read, static_cast<uint64_t>(bits * 125000)};
  }

  Trial search(const Goal& goal) const {
    const auto measure = [&](const Prices& prices) {
      ++trials;
      Trial trial{forecast(prices), prices};
      trial.kl = floor + factor * trial.kl;
      return trial;
    };
    return search_prices([&](const Prices& prices) { return forecast(prices); }, measure, goal);
  }
};

constexpr uint64_t bytes_at(double bits) { return static_cast<uint64_t>(bits * 125000); }

TEST_CASE("the search ends just under the budget in few trials, however far off the forecast is") {
  for (const double factor : {0.2, 1.25, 6.0}) {
    for (const double budget : {0.02, 0.045, 0.1}) {
      INFO("factor ", factor, ", budget ", budget);
      const Curve curve{.factor = factor, .floor = 0.002};
      const Trial found = curve.search({.kl = budget, .bytes = bytes_at(5.5)});
      CHECK(found.kl <= budget);
      CHECK(found.kl > 0.85 * budget);
      CHECK(found.bytes <= bytes_at(5.5));
      CHECK(curve.trials <= 4);
    }
  }
}

TEST_CASE("a smaller file reads more at the same budget, and by no more than is allowed for it") {
  const Trial fastest = Curve().search({.kl = 0.045});
  const Trial smaller = Curve().search({.kl = 0.045, .extra_reads = 0.02});
  const Trial limited = Curve().search({.kl = 0.045, .bytes = bytes_at(3.8)});
  CHECK(smaller.bytes < 0.9 * fastest.bytes);
  CHECK(smaller.bits_read <= 1.03 * fastest.bits_read);
  CHECK(limited.kl <= 0.045);
  CHECK(limited.bits_read > smaller.bits_read);
  CHECK(limited.bytes > bytes_at(3.79));
}

TEST_CASE("a size that rules out the budget is filled, in one trial") {
  const Curve curve;
  const Trial found = curve.search({.kl = 0.02, .bytes = bytes_at(2.5), .must_meet_kl = false});
  CHECK(found.bytes <= bytes_at(2.5));
  CHECK(found.bytes > bytes_at(2.49));
  CHECK(curve.trials == 1);
}

TEST_CASE("a budget that must be met is given up only after every row was read") {
  const Curve curve{.floor = 0.06};
  const Trial found = curve.search({.kl = 0.045});
  CHECK(found.kl < 0.0602);
  CHECK(found.bits_read == 8);
}

TEST_CASE("a budget just over the measure's floor is still met") {
  CHECK(Curve{.floor = 0.0445}.search({.kl = 0.045}).kl <= 0.045);
}

TEST_CASE("a model that nothing harms ends the search at a finite threshold") {
  const Trial found = Curve{.factor = 0}.search({.kl = 0.045, .extra_reads = 0.02});
  CHECK(found.prices.read > 0.03);
  CHECK(found.prices.read < 1);
}

TEST_CASE("the rows take the room that a vocabulary's step leaves") {
  const Curve curve{.vocabulary_bits = 0.5};
  const auto forecast = [&](const Prices& prices) { return curve.forecast(prices); };
  const uint64_t bytes = forecast(compact_prices(forecast, bytes_at(5.2))).bytes;
  CHECK(bytes <= bytes_at(5.2));
  CHECK(bytes > bytes_at(5.19));
}

}  // namespace
}  // namespace hotrow::test
