#include "predictor/replay.h"

#include <utility>

#include "predictor/row_reads.h"

namespace hotrow {

TokenChoices::TokenChoices(const Model& model) : model_(model) {
  const ModelConfig& config = model.config;
  for (const Role role : roles) {
    role_starts_[role] =
        std::exchange(layer_size_, layer_size_ + config.largest.uses_per_token(role) * config.largest.inputs(role));
  }
  rows_.resize(config.layers * layer_size_);
  experts_.resize(config.layers * config.largest.experts_used);
}

void TokenChoices::observe(size_t layer, Role role, size_t expert, std::span<const MatrixUse> uses) {
  const LayerShape& shape = model_.config.shapes[layer];
  if (const auto* matrix = std::get_if<PackedMatrix>(&model_.layers[layer].matrices[role][expert])) {
    uint8_t* planes = &rows_[rows_at(layer, role) + slot_ * shape.inputs(role)];
    for_each_row_read(*matrix, model_.packing->lambda, uses.front(),
                      [&](const RowRead& read) { planes[read.row] = (read.coarse ? 1 : 0) | (read.fine ? 2 : 0); });
  }
  if (role == Role::gate_up) experts_[experts_at(layer) + slot_] = static_cast<uint32_t>(expert);
  slot_ = (slot_ + 1) % shape.uses_per_token(role);
}

}  // namespace hotrow
