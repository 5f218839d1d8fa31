#pragma once

#include "runtime/weights/random_weights.h"
#include "tests/support/tiny_model.h"

// Random GGUF and PowerInfer files of any size and in any types.
namespace hotrow::test {

struct StoredContent {
  // The matrices take these in turn, passing over those whose blocks do not divide their rows.
  std::vector<WeightType> types = {WeightType::q4_0};
  size_t predictor_rank = 0;  // over 0 makes a PowerInfer file, whose predictors pick about a third of the neurons
  bool sparse = false;        // leaves the weights as a hole in the file, which reads as zeros
  bool q4_k_m = false;        // in place of `types`, those that llama.cpp gives a Q4_K_M file
};

void write_stored_model(const Path& path, const TinyShape& shape, const StoredContent& content);

}  // namespace hotrow::test
