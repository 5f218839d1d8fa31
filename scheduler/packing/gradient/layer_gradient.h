#pragma once

#include "cpu/device.h"
#include "predictor/calibration/sensitivity.h"
#include "scheduler/packing/gradient/attention_gradient.h"
#include "scheduler/packing/gradient/stream_gradient.h"

namespace hotrow {

// Watches a source model take a passage through one layer, then takes a gradient back through the same products. So
// it follows run_layers(), and knows only how to undo each kind of step.
class LayerGradient final : public ProductObserver {
 public:
  using Visit = FunctionRef<void(const ProductSpec& product, const OutputGradients& gradients)>;

  // `inputs` sees the products too.
  LayerGradient(cpu::Device& device, size_t layer, ProductObserver& inputs);

  void observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) override;
  void observe_outputs(const ProductSpec& product, const Handover& handover) override;

  // `gradient` is the residual's: at the layer's output before, and at its input afterwards. See MixerRecord for
  // `at_shared`.
  void take_back(RowsView gradient, Visit visit, RowsView at_shared = {});

 private:
  struct Record {
    Rows residual;  // [tokens, the residual's floats] when the product ran
    Rows outputs;   // [uses, outputs]
  };

  size_t uses(const ProductSpec& product) const { return device_.batch_tokens() * product.uses_per_token; }
  std::span<const ExpertChoice> choices(const ProductSpec& product) const;
  void take_back(const ProductSpec& product, RowsView at_output, RowsView at_input, Visit visit, RowsView at_shared);
  void take_back_branch(RowsView gradient, Visit visit, RowsView at_shared);
  void back_through_sum(const ProductSpec& product, RowsView gradient);
  void back_through_expert_norms(const ProductSpec& down, RowsView gradient);
  void back_through_expert_sum(size_t token, const float* at_sum);
  void back_through_latent_up(RowsView gradient);
  void back_through_latent_down();
  void back_through_mixer(RowsView at_shared);
  void back_through_mixer(const AttentionSpec& attention, const MixerRecord& record);
  void back_through_mixer(const LatentAttentionSpec& latent, const MixerRecord& record);
  void back_through_mixer(const DeltaNetSpec& delta_net, const MixerRecord& record);
  void back_through_mixer(const MambaSpec& mamba, const MixerRecord& record);
  void back_through_mixer(const ShortConvolutionSpec& convolution, const MixerRecord& record);
  void back_through_mixer(const NoMixer& /*none*/, const MixerRecord& /*record*/) {}
  void back_through_activation(const ProductSpec& gate_up);
  void back_through_product(const ProductSpec& product);
  void back_through_router(const ProductSpec& gate_up, RowsView gradient);
  void back_through_branch_norm(const ProductSpec& product, RowsView gradient);

  cpu::Device& device_;
  const Model& model_;

  const LayerSpec& spec_;
  ProductObserver& inputs_;

  std::vector<const ProductSpec*> order_;
  PerProduct<Record> records_;
  RowsView prepared_;  // the device's input to the mixer, which that changes in place
  RowsView mixed_;     // and its output
  const bool* sinks_ = nullptr;
  std::vector<ExpertChoice> choices_;
  Rows router_inputs_;  // [tokens, width]
  std::optional<StreamGradient> streams_;

  // Gradients, with a row for each use.
  Rows at_outputs_;
  PerProduct<Rows> at_inputs_;
  std::vector<float> at_weights_;        // those of the router
  std::vector<float> at_shared_logits_;  // [tokens] before the sigmoid of a shared expert's gate
};

}  // namespace hotrow
