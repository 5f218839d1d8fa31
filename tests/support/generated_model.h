#pragma once

#include "runtime/base/buffer.h"
#include "tests/support/tiny_model.h"

namespace hotrow::test {

constexpr size_t llama3_vocabulary = 128256;
const TinyShape shape_8b{32, 4096, 14336, 32, 8, 128, llama3_vocabulary, 8192};
const TinyShape shape_32b{64, 5120, 27648, 40, 8, 128, 152064, 8192};
const TinyShape shape_70b{80, 8192, 28672, 64, 8, 128, llama3_vocabulary, 8192};

struct GeneratedPacking {
  double fine_share = 1;
  float lambda = 0.004F;
  bool with_codes = true;  // without them it is good for planning only, and takes almost no memory
};

// A packed dense model of any size, made without a source: random codes, with scales that make some rows hotter than
// others, and frequencies to match. It gives realistic traffic and meaningless text. In memory, all layers share one
// set of sections.
class GeneratedModel {
 public:
  GeneratedModel(const TinyShape& shape, const GeneratedPacking& packing);
  GeneratedModel(const GeneratedModel&) = delete;

  const Model& model() const { return model_; }
  void write(const Path& path) const;

 private:
  std::string config_;
  std::string tokenizer_;
  PerProduct<Buffer<std::byte>> matrices_;
  Buffer<std::byte> vocabulary_;
  Model model_;
};

}  // namespace hotrow::test
