#pragma once

#include "apps/flags.h"
#include "runtime/sampling/sampler.h"

namespace hotrow::app {

// Declares --temp, --seed and the like, and holds their values once `flags` has been parsed.
class SamplingFlags {
 public:
  explicit SamplingFlags(Flags& flags) {
    flags.add_number("temp", options_.temperature, 0, 100, "0 is greedy (default 0.8)");
    flags.add_number("top-k", options_.top_k, 0, 1 << 30, "0 keeps all (default 40)");
    flags.add_number("top-p", options_.top_p, 0, 1, "default 0.95");
    flags.add_number("min-p", options_.min_p, 0, 1, "default 0.05");
    flags.add_number("repeat-penalty", options_.repeat_penalty, 0.01, 100, "default 1: none");
    flags.add_number("repeat-last-n", options_.repeat_last_n, 0, 1 << 24,
                     "tokens that the penalty looks at (default 64)");
    flags.add_number("presence-penalty", options_.presence_penalty, -2, 2,
                     "taken from the logit of each token that the answer has used (default 0)");
    flags.add_number("frequency-penalty", options_.frequency_penalty, -2, 2, "the same, for each use (default 0)");
    flags.add_number("seed,s", seed_, -1, 9e18, "default -1: a new one each time");
  }
  SamplingFlags(const SamplingFlags&) = delete;

  bool seeded() const { return seed_ >= 0; }

  // Without --seed, each call has a new one.
  SamplerOptions options() const {
    SamplerOptions options = options_;
    options.seed = seeded() ? static_cast<uint64_t>(seed_) : std::random_device()();
    return options;
  }

 private:
  SamplerOptions options_;
  int64_t seed_ = -1;
};

// For the commands that answer one prompt at a time.
inline void add_speculation_flag(Flags& flags, bool& off) {
  flags.add("no-speculation", off,
            "decode one token in each pass, without guessing the next ones from the text so far");
}

}  // namespace hotrow::app
