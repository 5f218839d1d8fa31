#include "scheduler/packing/estimate.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "cpu/products/dense.h"
#include "predictor/calibration/builtin_text.h"
#include "runtime/base/units.h"
#include "scheduler/observe/passages.h"
#include "scheduler/packing/neuron_encoder.h"
#include "scheduler/packing/search.h"
#include "scheduler/packing/size_limit.h"

namespace hotrow {
namespace {

size_t calibration_tokens() { return calibration_passages().size() * Passages::max_tokens; }

// In the FFNs that may get a predictor.
uint64_t predictable_weights(const ModelConfig& config) {
  uint64_t weights = 0;
  for (size_t layer = 0; layer < config.layers; ++layer) {
    const LayerSpec& spec = config.specs[layer];
    if (can_predict_neurons(config, layer))
      weights += (spec.ffns.front().gated ? 3 : 2) * spec.all_neurons() * spec.width;
  }
  return weights;
}

double dense_products_per_second(cpu::Team& team) {
  constexpr size_t size = 512, tokens = 48;
  const std::vector<BFloat> weights(size * size, to_bfloat(1));
  const Rows inputs(tokens, size), outputs(tokens, size);
  std::vector<MatrixUse> uses;
  uses.reserve(tokens);
  for (size_t token = 0; token < tokens; ++token) uses.push_back({inputs[token], outputs[token]});
  double fastest = INFINITY;
  for (int repeat = 0; repeat < 10; ++repeat) {
    const double start = now_seconds();
    cpu::multiply_dense(team, {std::as_bytes(std::span(weights)).data(), WeightType::bf16, size, size}, uses);
    fastest = std::min(fastest, now_seconds() - start);
  }
  return size * size * tokens / fastest;
}

// In units of one float product, fitted to the stages of SmolLM2 and Granite.
double packing_products(const ModelConfig& config, const PackOptions& options) {
  const auto active = static_cast<double>(config.active_layer_weights());
  const auto head = static_cast<double>(config.vocabulary * config.width);
  const auto parameters = static_cast<double>(config.parameters()), tokens = static_cast<double>(calibration_tokens());
  const double survey = tokens * (4.8 * active + 2 * head) + 900 * parameters;
  const double pass = tokens * (0.45 * active + 3 * head) + 250 * parameters;  // in int8, with both heads
  const double baseline = options.max_kl ? 0 : pass + 1100 * parameters;
  const double fitting = config.has_router() ? 2 : 8;                             // a token meets few of the experts
  const size_t passes = expected_trials(config) + (config.has_router() ? 3 : 2);  // for counts, prefill and a nudge
  return survey + baseline + 1200 * parameters + static_cast<double>(passes) * pass +
         tokens * fitting * static_cast<double>(predictable_weights(config));
}

}  // namespace

size_t expected_trials(const ModelConfig& config) { return (predictable_weights(config) > 0 ? 2 : 1) * usual_trials; }

PackEstimate estimate_pack(cpu::Team& team, const ModelConfig& config, const PackOptions& options) {
  const SizeLimit limit = size_limit(config, options);
  // Scales, offsets and exact rows add under 4%, and the tokenizer a few MiB.
  uint64_t largest = config.parameters() + config.parameters() / 25 + 16 * MiB;
  // Side matrices take 8.5 bits for each weight, and the projection of per-layer embeddings stays as it is.
  largest += config.side_weights() / 16 + config.layers * config.per_layer.size * config.width * sizeof(float);
  // An FFN as neurons takes at most 10 bits for each weight, with its predictor.
  const uint64_t predictable = predictable_weights(config);
  largest += predictable / 4;
  PackEstimate estimate{.most_bytes = std::min(largest, limit.bytes),
                        .seconds = packing_products(config, options) / dense_products_per_second(team),
                        .size_note = describe(limit, config, options)};
  estimate.least_bytes = limit.reason == SizeLimit::none ? smallest_pack_bytes(config) : estimate.most_bytes;
  // The codes, with a second copy of one layer's or one vocabulary's; the survey; and each layer's residuals.
  estimate.work_bytes = estimate.most_bytes +
                        std::max(config.layer_weights() / config.layers, config.vocabulary * config.width) +
                        config.parameters() / 25 + predictable + predictable / 4 +
                        (config.layers + 5) * calibration_tokens() * config.residual_floats() * sizeof(float);
  if (config.mtp_blocks > 0) {  // --bits does not count it
    estimate.least_bytes += config.mtp_weights();
    estimate.most_bytes += config.mtp_weights() + config.mtp_weights() / 14;
  }
  return estimate;
}

std::string describe(const PackEstimate& estimate) {
  const std::string from =
      estimate.least_bytes < estimate.most_bytes ? format_bytes(estimate.least_bytes) + " to " : "";
  return fmt::format("packing takes about {} and makes a file of {}{}; it needs {} of disk while it runs{}{}",
                     format_duration(std::max(1.0, estimate.seconds)), from, format_bytes(estimate.most_bytes),
                     format_bytes(estimate.most_bytes + estimate.work_bytes), estimate.size_note.empty() ? "" : "\n  ",
                     estimate.size_note);
}

}  // namespace hotrow
