#pragma once

#include <optional>

#include "runtime/base/function_ref.h"

// The search for a pack's two settings. Every trial costs a pass over the model, so it takes few.
namespace hotrow {

struct Trial {
  double fine_share = 1;  // of the fine rows, by size
  double lambda = 0;
  double kl = 0;
  double bits_read = 0;  // for each weight
};

using Measure = FunctionRef<Trial(double fine_share, double lambda)>;

// About how many trials each search takes.
constexpr size_t trials_for_threshold = 3;
constexpr size_t trials_for_both = 7;

// The fastest λ that meets `kl` with this share of fine rows. If none does, the slowest that is still worth its reads.
Trial search_threshold(Measure measure, double fine_share, double kl);

// The smallest share that meets `kl` at close to the best speed. If none does, the lowest KL that was found.
Trial search_both(Measure measure, double kl);

}  // namespace hotrow
