#include "predictor/placement/read_counts.h"

#include <cmath>

#include "predictor/selection/row_reads.h"

namespace hotrow {

void MatrixReads::record_rows(const PackedMatrix& matrix) const {
  const auto in_255ths = [&](uint32_t reads) { return static_cast<uint8_t>(std::lround(255.0 * reads / uses)); };
  for (size_t row = 0; row < matrix.rows(); ++row) {
    // An expert that no token used is taken to read its coarse rows only.
    writable(matrix.coarse_frequency)[row] = uses > 0 ? in_255ths(coarse[row]) : 255;
    writable(matrix.fine_frequency)[row] = uses > 0 ? in_255ths(fine[row]) : 0;
  }
}

ReadCounter::ReadCounter(const Model& model) : model_(model), reads_(model.layers.size()) {
  for (size_t layer = 0; layer < reads_.size(); ++layer) {
    for (const std::vector<Matrix>& matrices : model.layers[layer].matrices) {
      std::vector<MatrixReads>& reads = reads_[layer].emplace_back();
      for (const Matrix& matrix : matrices) {
        const auto* packed = std::get_if<PackedMatrix>(&matrix);
        const std::vector<uint32_t> zeros(packed != nullptr ? packed->rows() : 0);
        reads.push_back({.coarse = zeros, .fine = zeros});
      }
    }
  }
}

void ReadCounter::observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) {
  MatrixReads& reads = reads_[product.layer][product][expert];
  reads.uses += static_cast<uint32_t>(uses.size());
  const auto* matrix = std::get_if<PackedMatrix>(&model_.matrices(product)[expert]);
  if (matrix == nullptr) return;
  for (const MatrixUse& use : uses) {
    float energy = 0, energy_read = 0;
    for_each_row_read(*matrix, model_.packing->lambda, use, [&](const RowRead& read) {
      reads.coarse[read.row] += static_cast<uint32_t>(read.coarse);
      reads.fine[read.row] += static_cast<uint32_t>(read.fine);
      energy += read.coefficient * read.coefficient;
      energy_read += read.coefficient * read.coefficient * static_cast<float>(read.coarse);
    });
    reads.energy_read += energy_read < energy ? energy_read / energy : 1;
  }
}

void ReadCounter::record(const ProductSpec& product, size_t expert, PackedMatrix& matrix) const {
  const MatrixReads& reads = reads_[product.layer][product][expert];
  const uint32_t tokens = reads_[product.layer].front().front().uses;  // no router precedes the first product
  matrix.header.use_frequency = static_cast<float>(reads.uses) / static_cast<float>(tokens);
  reads.record_rows(matrix);
}

}  // namespace hotrow
