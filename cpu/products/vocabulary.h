#pragma once

#include <vector>

#include "cpu/products/product.h"
#include "cpu/team.h"
#include "runtime/base/buffer.h"

namespace hotrow::cpu {

// The embedding, and a packed head, which makes a coarse pass over every token, then refines the likely ones.
class VocabularyProducts {
 public:
  VocabularyProducts(Team& team, const Model& model);

  // `out` has room for a padded row.
  void embed(Token token, float* out, size_t thread);

  // Each use's input is a normalised residual, and its output a row of logits. Returns the bytes read.
  uint64_t predict(std::span<const MatrixUse> uses);

 private:
  // A rotated input, in int8.
  struct Query {
    int8_t* values;
    float scale;
    int32_t offset;  // cancels codes::level_offset
    float shift;     // the mean row's part of every logit
  };

  Query prepare(const PackedVocabulary& head, const float* input, size_t index, size_t thread);
  float coarse_pass(const PackedVocabulary& head, const Query& query, size_t first, float* logits) const;
  size_t refine(const PackedVocabulary& head, const Query& query, size_t first, float floor, float* logits) const;
  uint64_t predict_packed(const PackedVocabulary& head, std::span<const MatrixUse> uses);

  Team& team_;
  const Model& model_;
  Rows scratch_;           // [2 * threads, width]
  Buffer<int8_t> inputs_;  // [group, length]
  Buffer<float> peaks_;    // [group, chunks] the best coarse logit of each chunk of tokens
};

}  // namespace hotrow::cpu
