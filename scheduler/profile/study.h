#pragma once

#include "scheduler/engine/engine.h"
#include "scheduler/profile/cards.h"
#include "scheduler/profile/measure.h"
#include "scheduler/profile/text_source.h"

// Everything that `hotrow profile` finds out: it measures, saves and plans.
namespace hotrow {

struct StudyRequest {
  EngineRequest engine;  // its profile, if it has one, decides the placement
  TextRequest text;
  std::vector<Path> merged;
  Path output;
  bool plan_only = false;
  size_t quality_tokens = 256;
  size_t position = 64;  // of the token that is predicted: the middle of `hotrow bench`
  const Card* card = nullptr;
  double gpu_gb_per_second = 0;  // 0: the card's
  double cpu_gb_per_second = 0;  // 0: measured
  std::optional<uint64_t> ram;   // none: this machine's
  size_t clients = 1;            // that decode at once, each with a whole context
  bool with_sweep = false;
};

// A placement, and what is predicted of it.
struct Outcome {
  Placement placement;
  uint64_t vram_bytes = 0;
  uint64_t host_bytes = 0;
  Forecast forecast;
  bool fits = true;  // in RAM; the speeds hold only if it does
  // In tokens a second.
  double prefill_rate = 0;
  double deep_rate = 0;      // at the end of the context
  double parallel_rate = 0;  // of all the clients together
  double drafted_rate = 0;
};

// A budget too small to use leaves the CPU alone.
struct BudgetOutcomes {
  uint64_t budget = 0;
  Outcome split;
  Outcome whole_layers;
};

struct Study {
  struct Target {
    std::string name;
    double gb_per_second = 0;
    std::optional<uint64_t> budget;  // none if there is no card, and then the rest describes a typical one
  };
  struct Quality {
    std::string reference;
    size_t tokens = 0;
    std::vector<QualityPoint> points;
    std::vector<double> cpu_seconds;  // [points] predicted, for each token
  };

  Machine machine;
  Model model;  // with the profile's frequencies
  uint64_t model_bytes = 0;
  std::optional<Profile> profile;  // none with plan_only
  std::string text;                // what was measured
  Capacity capacity;
  Workload workload;
  CostModel costs;
  bool cpu_measured = false;
  uint64_t ram = 0;
  std::optional<double> bits_that_fit;  // if the chosen split does not fit and a smaller pack would
  Target target;

  Outcome cpu_only;
  BudgetOutcomes chosen;
  std::optional<Outcome> experts_by_layer;  // at the chosen budget, as --n-cpu-moe splits
  std::optional<Outcome> without_profile;   // at the chosen budget, as the model places itself
  // Both are empty for a model that no GPU can run.
  std::vector<BudgetOutcomes> by_card;  // [cards]
  std::vector<BudgetOutcomes> sweep;    // from no VRAM to all that the model can use, if it was asked for
  std::optional<Quality> quality;
  std::vector<std::string> assumptions;
};

// Of its peak bandwidth, a card is taken to reach this share.
constexpr double gpu_efficiency = 0.7;

Study run_study(const StudyRequest& request, Reporter& reporter);

}  // namespace hotrow
