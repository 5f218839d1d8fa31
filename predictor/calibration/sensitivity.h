#pragma once

#include "predictor/calibration/calibration.h"
#include "predictor/selection/router.h"
#include "runtime/base/buffer.h"

// What an error in a matrix's outputs costs. Take a gradient back through the model from logits whose covariance is
// the Hessian of KL: a small error d in an output with gradient g then costs d^2 E[g^2] / 2.
namespace hotrow {

// The gradient at the outputs of one product, for one passage.
struct OutputGradients {
  RowsView rows;                          // [uses, outputs]
  size_t uses;                            // those of one token are together
  std::span<const ExpertChoice> choices;  // [uses]; empty without a router
  const bool* sinks;                      // [tokens]
};

// Sums those of one layer.
class Sensitivity {
 public:
  explicit Sensitivity(const LayerSpec& layer);
  void add(const ProductSpec& product, const OutputGradients& gradients);

  // [outputs] E[g^2] for a token that is no sink, at a router weight of 1. A few tokens dominate each estimate, so it
  // leans on those of the layer's other experts, and of the other outputs of its part. `parts` are their sizes.
  std::vector<float> importance(const ProductSpec& product, size_t expert, std::span<const size_t> parts) const;

  // [uses] What an error costs in each use of the matrix, over that in an ordinary one at a router weight of 1.
  std::vector<float> costs(const ProductSpec& product, size_t expert) const;

 private:
  struct Sums {
    std::vector<float> squares;  // [outputs] over the uses that are no sinks
    double weight = 0;           // their squared router weights
    double uses = 0;
  };
  struct Use {
    float squares;  // over the outputs
    float weight;   // the router's, squared
  };

  PerProduct<Sums> layer_;
  PerProduct<std::vector<Sums>> experts_;
  PerProduct<std::vector<std::vector<Use>>> uses_;  // for each expert
};

}  // namespace hotrow
