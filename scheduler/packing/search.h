#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/base/function_ref.h"

// The search for a pack's prices. A forecast is cheap but only roughly right. A trial costs a pass over the model, so
// a few of them correct it.
namespace hotrow {

// Of a bit, in the unit of error that selection uses.
struct Prices {
  double read = 0;  // λ
  double stored = 0;
  double vocabulary = 0;  // stored there

  bool operator==(const Prices&) const = default;
};

struct TrialForecast {
  double kl = 0;
  double bits_read = 0;  // for each weight
  uint64_t bytes = 0;
};

// The same as it was measured.
struct Trial : TrialForecast {
  Prices prices;
};

struct Goal {
  double kl = 0;
  uint64_t bytes = UINT64_MAX;
  double extra_reads = 0;  // the share by which they may exceed the fewest, for a smaller file
  bool must_meet_kl = true;
};

using Forecaster = FunctionRef<TrialForecast(const Prices&)>;
using Measure = FunctionRef<Trial(const Prices&)>;

constexpr size_t usual_trials = 3;

uint64_t least_bytes(Forecaster forecast);
// For the lowest KL at this size that is worth its reads.
Prices compact_prices(Forecaster forecast, uint64_t bytes);

// The prices that read least within the goal, whose bytes are at least least_bytes(). If none meet its KL, those with
// the lowest; or, where it need not be met, the lowest that is worth its reads.
Trial search_prices(Forecaster forecast, Measure measure, const Goal& goal);

}  // namespace hotrow
