#include "scheduler/packing/search.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace hotrow {
namespace {

constexpr double least_lambda = 1e-7, greatest_lambda = 0.3;
constexpr double least_price = 1e-12, greatest_price = 1e24;
// A stored bit's price over a read one's: where size hardly counts, and where reads do not.
constexpr double least_ratio = 1e-4, greatest_ratio = 1e4;
// Where size rules out the budget, skipping adds about a tenth to KL at the first of these ratios, and a few percent
// at the second. It is pressed only as far as it takes to read no more than a default pack does.
constexpr double lean_ratio = 1.5, compact_ratio = 5, lean_bits = 3.1;
constexpr double usual_shortfall = 1.25;  // measured KL over the forecast, for a first guess
constexpr double close_enough = 0.94;     // of the KL
constexpr int enough_trials = 4, most_trials = 8;

// Bisects between a value that holds and one that need not, on a logarithmic scale, to within half a percent.
double last_that_holds(double holding, double other, FunctionRef<bool(double)> holds) {
  if (holds(other)) return other;
  while (std::fabs(std::log(other / holding)) > 0.005) {
    const double middle = std::sqrt(holding * other);
    (holds(middle) ? holding : other) = middle;
  }
  return holding;
}

// Finds prices by the forecast alone. A vocabulary changes precision all at once, which can leave much of the size
// unused. So each answer is found a second time, with the vocabularies as they were in the first.
class PriceFinder {
 public:
  PriceFinder(Forecaster forecast, const Goal& goal) : forecast_(forecast), goal_(goal) {}

  // The most exact that fit the size, at this ratio.
  Prices filling(double ratio) {
    return twice([&] { return filling_once(ratio); });
  }

  // Those that read least at this forecast KL, within the size.
  Prices fastest(double kl) {
    return twice([&] {
      const auto at = [&](double ratio) { return forecast_(meeting(kl, ratio)); };
      const double most_reads = (1 + goal_.extra_reads) * at(least_ratio).bits_read;
      double ratio =
          last_that_holds(least_ratio, compact_ratio, [&](double tried) { return at(tried).bits_read <= most_reads; });
      ratio = last_that_holds(greatest_ratio, ratio, [&](double tried) { return at(tried).bytes <= goal_.bytes; });
      return at(ratio).bytes <= goal_.bytes ? meeting(kl, ratio) : filling_once(ratio);
    });
  }

 private:
  Prices prices_at(double stored, double ratio) const {
    return {std::clamp(stored / ratio, least_lambda, greatest_lambda), stored, vocabulary_.value_or(stored)};
  }

  Prices meeting(double kl, double ratio) const {
    const auto meets = [&](double stored) { return forecast_(prices_at(stored, ratio)).kl <= kl; };
    return prices_at(last_that_holds(least_price, greatest_lambda * ratio, meets), ratio);
  }

  Prices filling_once(double ratio) const {
    const auto fits = [&](double stored) { return forecast_(prices_at(stored, ratio)).bytes <= goal_.bytes; };
    return prices_at(last_that_holds(greatest_price, least_price, fits), ratio);
  }

  Prices twice(FunctionRef<Prices()> find) {
    vocabulary_.reset();
    vocabulary_ = find().vocabulary;
    return find();
  }

  Forecaster forecast_;
  Goal goal_;
  std::optional<double> vocabulary_;
};

}  // namespace

uint64_t least_bytes(Forecaster forecast) { return forecast({greatest_lambda, greatest_price, greatest_price}).bytes; }

Prices compact_prices(Forecaster forecast, uint64_t bytes) {
  PriceFinder finder(forecast, {.bytes = bytes});
  const auto is_lean = [&](double ratio) { return forecast(finder.filling(ratio)).bits_read <= lean_bits; };
  return finder.filling(last_that_holds(lean_ratio, compact_ratio, is_lean));
}

Trial search_prices(Forecaster forecast, Measure measure, const Goal& goal) {
  PriceFinder finder(forecast, goal);
  const Prices most_exact = finder.filling(greatest_ratio), compact = compact_prices(forecast, goal.bytes);
  const double least_kl = forecast(most_exact).kl;
  std::optional<Trial> best, last;
  double wanted = goal.kl / usual_shortfall, last_expected = 0;
  double slope = 1;  // of ln(measured KL) against ln(forecast KL)
  for (int trials = 1; trials <= most_trials; ++trials) {
    const bool in_reach = wanted >= least_kl;
    const Prices prices = in_reach ? finder.fastest(wanted) : compact;
    const double expected = std::max(forecast(prices).kl, 1e-30);
    const bool repeats = last && prices == last->prices;
    const Trial trial = repeats ? *last : measure(prices);
    if (trial.kl <= goal.kl && (!best || trial.bits_read < best->bits_read)) best = trial;
    if (best && (best->kl >= close_enough * goal.kl || repeats || trials >= enough_trials)) return *best;

    // Over a short distance, noise would swamp the slope.
    if (const double distance = std::log(expected / last_expected); last && std::fabs(distance) > 0.3)
      slope = std::clamp(std::log(std::max(trial.kl, 1e-12) / std::max(last->kl, 1e-12)) / distance, 0.3, 1.5);
    const double aim = goal.kl * std::pow((1 + close_enough) / 2, best ? 1 : trials);  // lower after each miss
    wanted = std::min(expected, repeats ? wanted : expected) * std::pow(aim / std::max(trial.kl, 1e-12), 1 / slope);
    if (!best && !in_reach && wanted < least_kl) {
      if (!goal.must_meet_kl && wanted < close_enough * least_kl) return trial;
      break;
    }
    last = trial;
    last_expected = expected;
  }
  if (best) return *best;
  // KL is noisy, so only reading every row proves that the goal is out of reach.
  const Trial exact = measure(most_exact);
  return exact.kl <= goal.kl || goal.must_meet_kl ? exact : measure(compact);
}

}  // namespace hotrow
