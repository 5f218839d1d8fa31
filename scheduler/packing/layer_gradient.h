#pragma once

#include "cpu/device.h"
#include "predictor/sensitivity.h"

namespace hotrow {

// Watches a source model take a passage through one layer, then takes a gradient back through the same products. So
// it follows run_layers(), and knows only how to undo each role.
class LayerGradient final : public ProductObserver {
 public:
  using Visit = FunctionRef<void(Role role, const OutputGradients& gradients)>;

  // `inputs` sees the products too.
  LayerGradient(cpu::Device& device, size_t layer, ProductObserver& inputs);

  void observe(size_t layer, Role role, size_t expert, std::span<const MatrixUse> uses) override;
  void observe_outputs(size_t layer, Role role, const Handover& handover) override;

  // `gradient` is [tokens, width]: at the layer's output before, and at its input afterwards.
  void take_back(RowsView gradient, Visit visit);

 private:
  struct Record {
    Rows residual;  // [tokens, width] when the product ran
    Rows outputs;   // [uses, outputs]
  };

  size_t uses(Role role) const { return device_.batch_tokens() * shape_.uses_per_token(role); }
  std::span<const ExpertChoice> choices(Role role) const;
  void back_through_sum(Role role, RowsView gradient);
  void back_through_activation();
  void back_through_product(Role role);
  void back_through_router();
  void back_through_branch_norm(Role role, RowsView gradient);

  cpu::Device& device_;
  const Model& model_;
  size_t layer_;
  const LayerShape& shape_;
  ProductObserver& inputs_;

  std::vector<Role> order_;
  PerRole<Record> records_;
  RowsView turned_;  // the device's qkv, which attention changes in place
  const bool* sinks_ = nullptr;
  std::vector<ExpertChoice> choices_;

  // Gradients, with a row for each use.
  Rows at_outputs_;
  PerRole<Rows> at_inputs_;
  std::vector<float> at_weights_;  // those of the router
};

}  // namespace hotrow
