#pragma once

#include "scheduler/engine/engine.h"

namespace hotrow {

struct BenchmarkOptions {
  size_t prefill_tokens = 512;
  size_t decode_tokens = 128;
  size_t depth = 0;  // tokens in the cache before either phase
  size_t repetitions = 3;

  size_t context() const { return depth + std::max({prefill_tokens, decode_tokens, size_t{1}}); }
  size_t draft_prompt() const { return std::max<size_t>(1, depth + prefill_tokens); }
  size_t context_with_drafts() const { return draft_prompt() + decode_tokens + longest_pass; }
};

struct Spread {
  double mean = 0;
  double deviation = 0;
};

// Of answers that the model writes itself, greedily, after the prefilled text.
struct DraftBenchmark {
  Spread with_drafts;  // tokens a second
  Spread without;
  size_t drafted = 0;  // in one answer, as are the next two
  size_t accepted = 0;
  size_t decoded = 0;

  double tokens_per_pass() const { return static_cast<double>(decoded) / static_cast<double>(decoded - accepted); }
};

struct BenchmarkResult {
  Spread prefill;  // tokens a second
  Spread decode;   // tokens a second
  double decode_bytes_per_token = 0;
  double gpu_bytes_per_token = 0;  // of those
  double disk_bytes_per_token = 0;
  double bits_read_per_weight = 0;
  std::optional<DraftBenchmark> drafts;  // if the engine has them
};

// Both phases are fed the tokens of `text`, repeated if it is short: which rows are read depends on the text.
BenchmarkResult run_benchmark(Engine& engine, std::string_view text, const BenchmarkOptions& options,
                              Reporter& reporter);

}  // namespace hotrow
