#pragma once

#include <vector>

#include "predictor/placement/observer.h"
#include "runtime/model/model.h"

namespace hotrow {

// The rows and experts that one decoded token chose. Replaying them on another device separates its arithmetic from
// selection, where rounding can tip a threshold either way.
class TokenChoices final : public ProductObserver {
 public:
  explicit TokenChoices(const Model& model);
  void observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) override;
  // Keeps only the experts. Each device picks the neurons for itself.
  void observe_neurons(size_t layer, std::span<const float> input, std::span<const float> scores) override;

  // [uses, inputs] from rows_at(): for each row, a bit for each plane that was read.
  std::span<const uint8_t> rows() const { return rows_; }
  size_t rows_at(const ProductSpec& product) const { return starts_[product.layer][product]; }
  // [experts_used] from experts_at(), best first.
  std::span<const uint32_t> experts() const { return experts_; }
  size_t experts_at(size_t layer) const { return layer * most_experts_used_; }

 private:
  const Model& model_;
  size_t most_experts_used_;
  std::vector<PerProduct<size_t>> starts_;  // [layers] in rows_
  std::vector<uint8_t> rows_;
  std::vector<uint32_t> experts_;
  size_t use_ = 0;  // the next within a product
};

}  // namespace hotrow
