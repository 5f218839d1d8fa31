#pragma once

#include <vector>

#include "cpu/products/product.h"
#include "cpu/team.h"
#include "runtime/base/buffer.h"

namespace hotrow::cpu {

// One token's use of one expert of a NeuronFfn, or of the whole of one without experts.
struct NeuronUse {
  size_t first = 0;  // its neurons
  size_t count = 0;
  const float* input = nullptr;  // [width]
  float* scores = nullptr;       // [count]
  float* sums = nullptr;         // [width] for the answer, without the bias
};

// A NeuronFfn after its predictor: a gathered dot product for gate and up, and a gathered sum for down. A neuron whose
// ReLU is closed reads no further row.
class NeuronProducts {
 public:
  NeuronProducts(Team& team, const Model& model);

  // Returns the bytes read.
  uint64_t multiply(const NeuronFfn& ffn, std::span<const NeuronUse> uses);

 private:
  struct Scratch {
    Buffer<InputChunk> input;
    Buffer<uint32_t> neurons;
    Buffer<float> first;  // [neurons] each one's first sum, then its value
    Buffer<float> up;
  };

  void dot(const SourceMatrix::Part& part, const float* input, size_t count, Scratch& scratch, float* out) const;
  uint64_t add_listed(const NeuronFfn& ffn, const float* input, size_t count, Scratch& scratch, float* sums) const;

  Team& team_;
  const Model& model_;
  std::vector<Scratch> scratch_;  // [threads]
  Rows parts_;                    // [threads, width] partial sums, where threads share a use
};

}  // namespace hotrow::cpu
