#pragma once

#include "cpu/products/stored.h"
#include "cpu/products/vocabulary.h"

namespace hotrow::cpu {

// Computes what PerLayerEmbedding describes, a layer at a time.
class PerLayerEmbeddings {
 public:
  // All four must outlive it.
  PerLayerEmbeddings(Team& team, const Model& model, VocabularyProducts& vocabulary, StoredProducts& stored,
                     size_t max_batch);

  // The tokens that the following calls are about.
  void start_batch(std::span<const Token> tokens);
  // Writes [tokens, size]. Returns the bytes read.
  uint64_t embed(size_t layer, RowsView out);

 private:
  Team& team_;
  const Model& model_;
  VocabularyProducts& vocabulary_;
  StoredProducts& stored_;
  std::vector<float> norm_;      // [size], with the division by sqrt(2)
  Rows embeddings_;              // [tokens, width]
  Rows table_rows_;              // [tokens, layers * size]
  std::vector<MatrixUse> uses_;  // [tokens]
  std::span<const Token> tokens_;
  bool looked_up_ = false;  // whether the rows are those of `tokens_`
};

}  // namespace hotrow::cpu
