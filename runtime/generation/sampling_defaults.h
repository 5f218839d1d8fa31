#pragma once

#include <map>
#include <string>
#include <variant>

#include "runtime/generation/sampler.h"

// How a model samples unless a request says otherwise: the flags, then the model's own files, then hotrow's defaults.
namespace hotrow {

struct Model;

struct SamplingParameter {
  const char* flag;
  std::variant<float SamplerOptions::*, int SamplerOptions::*, size_t SamplerOptions::*> member;
  double low, high;
  const char* help;

  bool is_whole() const { return !std::holds_alternative<float SamplerOptions::*>(member); }
};

constexpr SamplingParameter sampling_parameters[] = {
    {"temp", &SamplerOptions::temperature, 0, 100, "0 is greedy (default: the model's, or 0.8)"},
    {"top-k", &SamplerOptions::top_k, 0, 1 << 30, "0 keeps all (default: the model's, or 40)"},
    {"top-p", &SamplerOptions::top_p, 0, 1, "default: the model's, or 0.95"},
    {"min-p", &SamplerOptions::min_p, 0, 1, "default: the model's, or 0.05"},
    {"repeat-penalty", &SamplerOptions::repeat_penalty, 0.01, 100, "1 is none (default: the model's, or 1)"},
    {"repeat-last-n", &SamplerOptions::repeat_last_n, -1, 1 << 24,
     "tokens that the penalty looks at; -1 is all (default: the model's, or 64)"},
    {"presence-penalty", &SamplerOptions::presence_penalty, -2, 2,
     "taken from the logit of each token that the answer has used (default: the model's, or 0)"},
    {"frequency-penalty", &SamplerOptions::frequency_penalty, -2, 2,
     "the same, for each use (default: the model's, or 0)"},
    {"typical-p", &SamplerOptions::typical_p, 0, 1, "locally typical sampling; 1 is none (default: the model's, or 1)"},
    {"xtc-probability", &SamplerOptions::xtc_probability, 0, 1,
     "how often to exclude the top choices (default: the model's, or 0)"},
    {"xtc-threshold", &SamplerOptions::xtc_threshold, 0, 1, "the probability from which a token is one (default 0.1)"},
    {"dry-multiplier", &SamplerOptions::dry_multiplier, 0, 100,
     "the penalty for repeating a run of tokens (default: the model's, or 0)"},
    {"dry-base", &SamplerOptions::dry_base, 1, 100, "its growth with each further token of the run (default 1.75)"},
    {"dry-allowed-length", &SamplerOptions::dry_allowed_length, 0, 1 << 24, "the run at which it starts (default 2)"},
    {"dry-penalty-last-n", &SamplerOptions::dry_last_n, -1, 1 << 24, "tokens that it looks at (default -1: all)"}};

using SamplingValues = std::map<std::string_view, double>;  // by SamplingParameter::flag, and within its range

struct SamplingDefaults {
  SamplerOptions options;
  bool has_repeat_penalty = false;  // from the flags or the model
  std::string summary;              // where each value came from, and which of the model's could not be applied
};

// Reads generation_config.json, or a GGUF header's general.sampling.* keys. `context` is in tokens.
SamplingDefaults sampling_defaults(const Model& model, size_t context, const SamplingValues& flags = {});

}  // namespace hotrow
