#include "scheduler/packing/gradient/head_gradient.h"

#include <cmath>
#include <random>

#include "cpu/products/dense.h"
#include "scheduler/observe/comparison.h"
#include "scheduler/packing/gradient/attention_gradient.h"
#include "scheduler/packing/gradient/stream_gradient.h"

namespace hotrow {
namespace {

// Replaces a token's logits with a random vector whose covariance is diag(p) - p p^T, taken back to the head's output.
// Random signs give that with far less variance than a sampled token would.
void draw_gradient(const cpu::Kernels& kernels, const ModelConfig& config, size_t seed, float* logits, float* roots) {
  const float total = kernels.log_total(logits, config.vocabulary), cap = config.logit_cap;
  std::mt19937_64 random(seed);
  uint64_t signs = 0;
  float sum = 0;
  for (size_t i = 0; i < config.vocabulary; ++i, signs >>= 1) {
    if (i % 64 == 0) signs = random();
    const float root = std::exp(std::max(logits[i] - total, -60.F) / 2);
    sum += roots[i] = (signs & 1) != 0 ? root : -root;
  }
  for (size_t i = 0; i < config.vocabulary; ++i) {
    const float slope = cap > 0 ? 1 - logits[i] * logits[i] / (cap * cap) : 1;
    logits[i] = roots[i] * (1 - roots[i] * sum) * slope * config.logit_scale;
  }
}

}  // namespace

HeadGradient head_gradient(cpu::Device& device, Passages& text) {
  const Model& model = device.model();
  const ModelConfig& config = model.config;
  cpu::Team& team = device.team();
  std::vector<float> gradient(text.state().size()), squares(config.vocabulary);
  const Buffer<float> buffer(Passages::max_tokens * config.vocabulary);
  const RowsView logits{buffer.data(), config.vocabulary};
  const Rows roots(team.threads(), config.vocabulary);
  for (size_t passage = 0; passage < text.size(); ++passage) {
    const size_t count = scored_tokens(text.length(passage)),
                 first = text.start(passage) + text.length(passage) - count;
    text.predict(device, passage, buffer.span().first(count * config.vocabulary));
    team.run(count, [&](size_t t, size_t thread) {
      draw_gradient(team.kernels(), config, first + t, logits[t], roots[thread]);
    });
    for (size_t t = 0; t < count; ++t) {
      const float* row = logits[t];
#pragma omp simd
      for (size_t i = 0; i < config.vocabulary; ++i) squares[i] += row[i] * row[i];
    }

    const size_t floats = config.residual_floats();
    const RowsView residuals{&text.residuals()[first * floats], floats}, out{&gradient[first * floats], floats};
    if (config.streams.count > 1) {
      StreamGradient streams(team, model, count);
      streams.enter_head(residuals, count);
      cpu::add_transposed_product(team, std::get<DenseMatrix>(model.head), logits, count, streams.at_input());
      streams.leave(out);
      continue;
    }
    const Rows projected(count, config.vocabulary_width);
    const bool projects = model.project_out.data != nullptr;
    cpu::add_transposed_product(team, std::get<DenseMatrix>(model.head), logits, count, projects ? projected : out);
    if (projects) cpu::add_transposed_product(team, model.project_out, projected, count, out);
    for (size_t t = 0; config.has_final_norm && t < count; ++t) {
      back_through_norm(device.norm_of(model.final_norm, model.final_norm_bias), residuals[t], out[t]);
    }
  }
  return {std::move(gradient), std::move(squares)};
}

}  // namespace hotrow
