#pragma once

#include <vector>

#include "predictor/placement/observer.h"
#include "runtime/model/model.h"

namespace hotrow {

// A matrix that is not packed has only its uses: each reads all of it.
struct MatrixReads {
  uint32_t uses = 0;
  double energy_read = 0;        // the share of the squared coefficients that was in rows read, summed over uses
  std::vector<uint32_t> coarse;  // [rows]
  std::vector<uint32_t> fine;    // [rows]

  // Writes the frequencies of a packed matrix, whose arrays are writable.
  void record_rows(const PackedMatrix& matrix) const;
};
using ModelReads = std::vector<PerProduct<std::vector<MatrixReads>>>;  // [layers, products, experts]

// Counts how often each expert is used, and how often selection reads each packed row: what placement goes by.
class ReadCounter final : public ProductObserver {
 public:
  explicit ReadCounter(const Model& model);
  void observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) override;

  const ModelReads& reads() const& { return reads_; }
  ModelReads reads() && { return std::move(reads_); }
  // Writes the frequencies into `matrix`, a writable copy of the model's.
  void record(const ProductSpec& product, size_t expert, PackedMatrix& matrix) const;

 private:
  const Model& model_;
  ModelReads reads_;
};

}  // namespace hotrow
