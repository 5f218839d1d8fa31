#pragma once

#include <span>

#include "predictor/placement.h"
#include "predictor/selection.h"
#include "runtime/model/roles.h"

namespace hotrow {

// Sees every product before it is computed, for calibration and for counting reads.
class ProductObserver {
 public:
  virtual ~ProductObserver() = default;
  virtual void observe(size_t layer, Role role, size_t expert, std::span<const MatrixUse> uses) = 0;
  // Follows the products of that role: their outputs are in `sums`, and nothing has been done with them yet.
  virtual void observe_outputs(size_t /*layer*/, Role /*role*/, const Handover& /*handover*/) {}
  // In a layer with a NeuronFfn, in place of gate_up and down: one token's input, and its predictor's scores.
  virtual void observe_neurons(size_t /*layer*/, std::span<const float> /*input*/, std::span<const float> /*scores*/) {}
};

}  // namespace hotrow
