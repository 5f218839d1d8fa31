#pragma once

#include <vector>

#include "predictor/selection/selection.h"
#include "runtime/base/function_ref.h"
#include "runtime/model/model.h"

// Low-rank predictors of which ReLU neurons fire (docs/packing.md).
namespace hotrow {

// score = expand * reduce * (x - the inputs' mean) + bias
//
// A score is the predicted first sum, in standard deviations of its own error, plus a margin for a neuron that is
// costly to miss. So one threshold serves them all, and it lies within a few units of zero.
struct NeuronPredictor {
  size_t rank = 0;
  std::vector<float> mean;    // [width]
  std::vector<float> reduce;  // [rank, width]
  std::vector<float> expand;  // [neurons, rank]
  std::vector<float> bias;    // [neurons]
};

struct NeuronEvidence {
  std::span<const SourceMatrix::Part> first;  // for each expert, [neurons, width]: the sums that the ReLU acts on
  std::span<const float> worth;               // [all neurons] how far a unit of each sum moves the FFN's output
  std::span<const float> inputs;              // [tokens, width] from calibration
};

// A device's float product: uses[u].output[n] = row n . uses[u].input
using DenseProduct = FunctionRef<void(const DenseMatrix& weights, std::span<const MatrixUse> uses)>;

// One predictor for each of `ranks`, which ascend to at most the width and the number of neurons.
std::vector<NeuronPredictor> fit_neuron_predictors(const NeuronEvidence& evidence, std::span<const size_t> ranks,
                                                   DenseProduct multiply);

}  // namespace hotrow
