#include "scheduler/packing/gradient/stream_gradient.h"

#include <algorithm>

#include "cpu/products/dense.h"
#include "scheduler/packing/gradient/attention_gradient.h"

namespace hotrow {

StreamGradient::StreamGradient(cpu::Team& team, const Model& model, size_t max_tokens)
    : team_(team),
      model_(model),
      config_(model.config),
      mixer_(team, model, max_tokens),
      at_output_(max_tokens, config_.width),
      at_input_(max_tokens, config_.width),
      at_projected_(max_tokens, config_.streams.rank + config_.streams.count),
      at_normed_(max_tokens, config_.residual_floats()),
      at_gates_(max_tokens, config_.residual_floats()) {}

void StreamGradient::enter(const std::vector<float>& norm, const StreamMatrices& matrices, RowsView streams,
                           size_t tokens) {
  norm_ = &norm;
  matrices_ = matrices;
  streams_ = streams;
  tokens_ = tokens;
  for (const Rows* rows : {&at_output_, &at_input_, &at_projected_}) std::fill((*rows)[0], (*rows)[tokens], 0.F);
}

RowsView StreamGradient::enter_branch(size_t layer, Branch branch, RowsView streams, size_t tokens, RowsView gradient) {
  const size_t width = config_.width;
  mixer_.mix(layer, branch, streams, tokens, at_input_);
  enter(model_.layers[layer].vectors[norms_of(branch).input], model_.layers[layer].streams(branch), streams, tokens);
  team_.run(tokens, [&](size_t t, size_t /*thread*/) {
    for (size_t stream = 0; stream < config_.streams.count; ++stream) {
      team_.kernels().add_scaled(at_output_[t], gradient[t] + stream * width, mixer_.injection(t)[stream], width);
    }
  });
  return at_output_;
}

void StreamGradient::enter_head(RowsView streams, size_t tokens) {
  mixer_.mix_for_head(streams, tokens, at_input_);
  enter(model_.final_norm, model_.head_streams(), streams, tokens);
}

void StreamGradient::add_output(RowsView output, RowsView gradient) const {
  const auto [count, rank] = config_.streams;
  for (size_t t = 0; t < tokens_; ++t) {
    for (size_t stream = 0; stream < count; ++stream) {
      const float weight = mixer_.injection(t)[stream], slope = weight * (1 - weight / 2) / static_cast<float>(count);
      at_projected_[t][rank + stream] +=
          slope * dot_product(output[t], gradient[t] + stream * config_.width, config_.width);
    }
  }
}

void StreamGradient::back_through_mean(size_t token) const {
  float *at_normed = at_normed_[token], *at_gates = at_gates_[token];
  cpu::normalize_streams(team_.kernels(), config_, *norm_, streams_[token], at_gates);
  for (size_t i = 0; i < config_.residual_floats(); ++i) {
    const float sigmoid = RouterRule::logistic(mixer_.gates()[token][i]);
    at_normed[i] = at_input_[token][i % config_.width] * sigmoid / static_cast<float>(config_.streams.count);
    at_gates[i] *= at_normed[i] * (1 - sigmoid);
  }
}

void StreamGradient::leave(RowsView gradient) const {
  const size_t rank = config_.streams.rank, width = config_.width;
  const float share = 1 / static_cast<float>(config_.streams.count);
  const RowsView at_projected = at_projected_;
  team_.run(tokens_, [&](size_t t, size_t /*thread*/) { back_through_mean(t); });
  cpu::add_transposed_product(team_, matrices_.up, at_gates_, tokens_, at_projected);
  for (size_t t = 0; t < tokens_; ++t) {
    for (size_t i = 0; i < rank; ++i) at_projected[t][i] *= share * silu_slope(share * mixer_.projected()[t][i]);
  }
  cpu::add_transposed_product(team_, matrices_.down, at_projected, tokens_, at_normed_);
  if (matrices_.inject.data != nullptr) {
    cpu::add_transposed_product(team_, matrices_.inject, at_projected.from_column(rank), tokens_, at_normed_);
  }
  team_.run(tokens_, [&](size_t t, size_t /*thread*/) {
    for (size_t first = 0; first < config_.residual_floats(); first += width) {
      back_through_norm({&(*norm_)[first], nullptr, width, config_.norm_epsilon}, streams_[t] + first,
                        at_normed_[t] + first);
    }
    team_.kernels().add_scaled(gradient[t], at_normed_[t], 1, config_.residual_floats());
  });
}

}  // namespace hotrow
