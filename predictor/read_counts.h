#pragma once

#include <vector>

#include "predictor/observer.h"
#include "runtime/model/model.h"

namespace hotrow {

// Counts how often selection reads each row of a packed model: what placement goes by.
class ReadCounter final : public ProductObserver {
 public:
  explicit ReadCounter(const Model& model);
  void observe(size_t layer, Role role, size_t expert, std::span<const MatrixUse> uses) override;

  // Writes the frequencies into `matrix`, a writable copy of the model's. The fine ones cover every row, stored or not.
  void record(size_t layer, Role role, size_t expert, PackedMatrix& matrix) const;

 private:
  struct Counts {
    uint32_t uses = 0;
    std::vector<uint32_t> coarse;  // [rows]
    std::vector<uint32_t> fine;    // [rows]
  };

  const Model& model_;
  std::vector<PerRole<std::vector<Counts>>> counts_;  // [layers, roles, experts]
};

}  // namespace hotrow
