#pragma once

#include <span>

#include "predictor/placement/placement.h"
#include "predictor/selection/selection.h"

namespace hotrow {

// Sees every product before it is computed, for calibration and for counting reads.
class ProductObserver {
 public:
  virtual ~ProductObserver() = default;
  virtual void observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) = 0;
  // Follows all of its matrices: their outputs are in `sums`, and nothing has been done with them yet.
  virtual void observe_outputs(const ProductSpec& /*product*/, const Handover& /*handover*/) {}
  // The router's, for all the tokens, wherever the CPU gets to know them.
  virtual void observe_choices(size_t /*layer*/, std::span<const ExpertChoice> /*choices*/) {}
  // In a layer with a NeuronFfn, in place of gate_up and down: one token's input, and its predictor's scores.
  // Those of the experts that it does not use are minus infinity.
  virtual void observe_neurons(size_t /*layer*/, std::span<const float> /*input*/, std::span<const float> /*scores*/) {}
};

}  // namespace hotrow
