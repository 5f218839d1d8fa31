#include "predictor/placement/replay.h"

#include <cmath>

#include "predictor/selection/row_reads.h"

namespace hotrow {

TokenChoices::TokenChoices(const Model& model)
    : model_(model),
      most_experts_used_(model.config.most_experts_used()),
      experts_(model.config.layers * most_experts_used_) {
  size_t size = 0;
  for (const LayerSpec& layer : model.config.specs) {
    PerProduct<size_t>& starts = starts_.emplace_back();
    for (const ProductSpec& product : layer.products) {
      starts.push_back(size);
      size += product.uses_per_token * product.inputs;
    }
  }
  rows_.resize(size);
}

void TokenChoices::observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) {
  if (const auto* matrix = std::get_if<PackedMatrix>(&model_.matrices(product)[expert])) {
    uint8_t* planes = &rows_[rows_at(product) + use_ * product.inputs];
    for_each_row_read(*matrix, model_.packing->lambda, uses.front(),
                      [&](const RowRead& read) { planes[read.row] = (read.coarse ? 1 : 0) | (read.fine ? 2 : 0); });
  }
  if (product.routed) experts_[experts_at(product.layer) + use_] = static_cast<uint32_t>(expert);
  use_ = (use_ + 1) % product.uses_per_token;
}

void TokenChoices::observe_neurons(size_t layer, std::span<const float> /*input*/, std::span<const float> scores) {
  const LayerSpec& spec = model_.config.specs[layer];
  size_t next = experts_at(layer);
  for (uint32_t expert = 0; spec.has_router() && expert < spec.router().experts; ++expert) {
    if (scores[spec.first_neuron(0, expert)] != -INFINITY) experts_[next++] = expert;
  }
}

}  // namespace hotrow
