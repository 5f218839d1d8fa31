#pragma once

#include <random>

#include "apps/cli/flags.h"
#include "runtime/generation/sampling_defaults.h"

namespace hotrow::app {

// Declares --temp, --seed and the like, and holds their values once `flags` has been parsed.
class SamplingFlags {
 public:
  explicit SamplingFlags(Flags& flags) {
    for (const SamplingParameter& parameter : sampling_parameters) {
      const auto store = [this, &parameter](const std::string& text) {
        given_[parameter.flag] = static_cast<double>(
            Flags::parse_number(parameter.flag, text, parameter.low, parameter.high, parameter.is_whole()));
      };
      flags.add(parameter.flag, parameter.is_whole() ? "N" : "X", store, parameter.help);
    }
    flags.add_texts("dry-sequence-breaker", dry_breakers_,
                    R"(text that ends a run for DRY, or none; may be repeated (default: a line break, :, " and *))");
    flags.add_number("seed,s", seed_, -1, 9e18, "default -1: a new one each time");
  }
  SamplingFlags(const SamplingFlags&) = delete;

  // Takes what the flags leave open from the model, and returns the report's line. It comes before options().
  ReportLine resolve(Engine& engine) {
    defaults_ = sampling_defaults(engine.model(), engine.backend().context(), given_);
    return {"sampling", defaults_.summary};
  }

  bool seeded() const { return seed_ >= 0; }
  bool has_repeat_penalty() const { return defaults_.has_repeat_penalty; }

  // Without --seed, each call has a new one.
  SamplerOptions options() const {
    SamplerOptions options = defaults_.options;
    if (!dry_breakers_.empty()) options.dry_breakers = dry_breakers_;
    std::erase(options.dry_breakers, "none");
    options.seed = seeded() ? static_cast<uint64_t>(seed_) : std::random_device()();
    return options;
  }

 private:
  SamplingValues given_;
  SamplingDefaults defaults_;
  std::vector<std::string> dry_breakers_;
  int64_t seed_ = -1;
};

}  // namespace hotrow::app
