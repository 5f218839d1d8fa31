#pragma once

#include "cpu/team.h"
#include "runtime/formats/container.h"
#include "scheduler/observe/passages.h"

namespace hotrow {

// A packed model with every fine row, spread over a work folder: one file for each layer. How many of those rows the
// finished file keeps, and λ, can be changed freely.
class Draft {
 public:
  // Encodes what the folder does not hold yet. Afterwards `reference` has been through all of the source's layers.
  Draft(cpu::Team& team, const Model& source, Passages& calibration, Passages& reference, const Path& folder,
        Reporter& reporter);

  const Model& model() const { return model_; }

  // Keeps the fine rows that gain the most, up to this share of the weights.
  void choose(double fine_share, float lambda);

  // Puts `ffn` in place of the layer's packed FFN, or brings that back.
  void set_neurons(size_t layer, std::optional<NeuronFfn> ffn);

  // The matrix's section with all its fine rows.
  Bytes section(const ProductSpec& product, size_t expert) const;
  const Container& vocabulary() const { return parts_.back(); }

 private:
  struct RankedMatrix {
    PackedMatrix* matrix;
    std::span<const float> gains;  // [rows] descending
    float stake;                   // over the median
  };

  std::vector<Container> parts_;  // the layers, then the vocabulary
  Model model_;
  std::vector<RankedMatrix> ranked_;
  // [layers] What a NeuronFfn has displaced. It stays ranked, so a share means the same rows in the other matrices.
  std::vector<PerProduct<std::vector<Matrix>>> displaced_;
};

}  // namespace hotrow
