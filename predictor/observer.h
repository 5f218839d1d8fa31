#pragma once

#include <span>

#include "predictor/selection.h"
#include "runtime/model/architecture.h"

namespace hotrow {

// Sees every product before it is computed, for calibration and for counting reads.
class ProductObserver {
 public:
  virtual ~ProductObserver() = default;
  virtual void observe(size_t layer, Role role, size_t expert, std::span<const MatrixUse> uses) = 0;
};

}  // namespace hotrow
