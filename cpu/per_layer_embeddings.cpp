#include "cpu/per_layer_embeddings.h"

namespace hotrow::cpu {

PerLayerEmbeddings::PerLayerEmbeddings(Team& team, const Model& model, VocabularyProducts& vocabulary,
                                       StoredProducts& stored, size_t max_batch)
    : team_(team), model_(model), vocabulary_(vocabulary), stored_(stored), norm_(model.per_layer_norm_weights()) {
  if (norm_.empty()) return;
  embeddings_ = Rows(max_batch, model.config.width);
  table_rows_ = Rows(max_batch, model.per_layer_table.inputs);
  uses_.resize(max_batch);
}

void PerLayerEmbeddings::start_batch(std::span<const Token> tokens) {
  tokens_ = tokens;
  looked_up_ = false;
}

uint64_t PerLayerEmbeddings::embed(size_t layer, RowsView out) {
  const DenseMatrix& table = model_.per_layer_table;
  const size_t size = norm_.size(), count = tokens_.size();
  if (!looked_up_) {
    team_.run(count, [&](size_t token, size_t thread) {
      vocabulary_.embed(tokens_[token], embeddings_[token], thread);
      read_weights(table, static_cast<size_t>(tokens_[token]), 0, table.inputs, table_rows_[token]);
    });
    looked_up_ = true;
  }
  for (size_t token = 0; token < count; ++token) uses_[token] = {embeddings_[token], out[token]};
  const uint64_t bytes =
      stored_.multiply(output_range(model_.per_layer_projection, layer * size, size), std::span(uses_).first(count));
  const Norm norm{norm_.data(), nullptr, size, model_.per_layer_norm_epsilon()};
  const float table_scale = model_.per_layer_table_scale();
  for (size_t token = 0; token < count; ++token) {
    team_.kernels().normalize(out[token], norm, out[token]);
    team_.kernels().add_scaled(out[token], table_rows_[token] + layer * size, table_scale, size);
  }
  return bytes;
}

}  // namespace hotrow::cpu
