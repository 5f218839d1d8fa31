#pragma once

#include "cpu/attention.h"
#include "cpu/product_list.h"
#include "cpu/products/batched.h"
#include "cpu/products/gathered.h"
#include "cpu/products/vocabulary.h"
#include "predictor/replay.h"
#include "runtime/decoder/backend.h"

namespace hotrow::cpu {

// Runs a model, packed or as its source stores it, on the CPU. All memory is reserved here, none while decoding.
class Device final : public Backend, public LayerSteps {
 public:
  Device(Team& team, const Model& model, size_t context, size_t max_batch);

  static uint64_t activation_bytes(const ModelConfig& config, size_t tokens);

  size_t context() const override { return context_; }
  size_t max_batch() const override { return limits_.tokens; }
  Traffic traffic() const override { return traffic_; }

  void run(const Batch& batch) override;

  void normalize(size_t layer, Branch branch) override;
  void multiply(size_t layer, Role role) override;
  void attend(size_t layer) override;
  void route(size_t layer) override;
  void activate(size_t layer) override;

  // For callers that run only some of the steps, or share them with a GPU. All are about the batch given to begin().
  void begin(const Batch& batch);
  void embed();
  void predict();
  void multiply_share(size_t layer, Role role, const Handover& handover, std::span<const RowSplit> splits);
  void attend(size_t layer, RowsView qkv, RowsView attended);
  std::span<float> residual(size_t token) const { return {residual_[token], config_.width}; }
  Team& team() const { return team_; }

  void set_observer(ProductObserver* observer) { observer_ = observer; }
  // Decoded tokens take these choices in place of their own. Null ends that.
  void follow_choices(const TokenChoices* choices) { replay_ = choices; }

 private:
  void for_each_token(size_t count, FunctionRef<void(size_t token, size_t thread)> action);
  uint64_t compute(std::span<const Product> products);
  void add_branch(Role role);

  Team& team_;
  const Model& model_;
  const ModelConfig& config_;
  size_t context_;
  ProductLimits limits_;

  Rows residual_;                      // [tokens, width]
  Rows normed_;                        // [tokens, width]
  Rows qkv_;                           // [tokens, queries + 2 * keys]
  Rows attended_;                      // [tokens, queries]
  Rows gate_up_;                       // [tokens * experts_used, 2 * neurons]; the activation replaces the gate
  Rows branch_;                        // [tokens * experts_used, width]; also the router's logits
  Buffer<bool> sinks_;                 // [tokens] in the current layer
  std::vector<ExpertChoice> choices_;  // [tokens, experts_used]
  std::vector<MatrixUse> token_uses_;  // [tokens] for the router and the head

  ProductList list_;
  GatheredProducts gathered_;
  BatchedProducts batched_;
  VocabularyProducts vocabulary_;
  CachedAttention attention_;

  Batch batch_;
  Traffic traffic_;
  ProductObserver* observer_ = nullptr;
  const TokenChoices* replay_ = nullptr;
};

ProductLimits product_limits(const ModelConfig& config, size_t tokens);

}  // namespace hotrow::cpu
