#pragma once

#include <optional>

#include "scheduler/engine/engine.h"
#include "scheduler/observe/comparison.h"

namespace hotrow {

struct PerplexityOptions {
  size_t chunks = SIZE_MAX;  // at most
  Reading reading = Reading::selected;
  size_t batch_size = SIZE_MAX;  // 1 runs the decode kernels themselves
  // Given the logits of the scored tokens, [tokens, vocabulary], a part at a time.
  std::function<void(std::span<const float>)> on_logits;
};

struct PerplexityResult {
  size_t chunks = 0;
  size_t tokens = 0;  // scored
  double perplexity = 0;
  double bits_read_per_weight = 0;
  double reference_perplexity = 0;
  std::optional<Comparison> comparison;
};

// As llama.cpp scores: the text is cut into chunks of the engine's context, each run from an empty cache, and only
// the second half of each is scored. `reference` may be null.
PerplexityResult measure_perplexity(Engine& engine, Engine* reference, std::string_view text,
                                    const PerplexityOptions& options, Reporter& reporter);

}  // namespace hotrow
