#pragma once

#include "runtime/base/buffer.h"
#include "tests/support/tiny_model.h"

namespace hotrow::test {

constexpr size_t llama3_vocabulary = 128256;
const TinyShape shape_8b{32, 4096, 14336, 32, 8, 128, llama3_vocabulary, 32768};
const TinyShape shape_32b{64, 5120, 27648, 40, 8, 128, 152064, 8192};
const TinyShape shape_70b{80, 8192, 28672, 64, 8, 128, llama3_vocabulary, 8192};
// Qwen3.5-9B and Qwen3.6-35B-A3B.
const TinyShape shape_9b{.layers = 32,
                         .width = 4096,
                         .neurons = 12288,
                         .heads = 16,
                         .kv_heads = 4,
                         .head_size = 256,
                         .vocabulary = 248320,
                         .max_context = 32768,
                         .delta_heads = 16,
                         .delta_size = 128,
                         .attention_interval = 4};
const TinyShape shape_35b_a3b{.layers = 40,
                              .width = 2048,
                              .neurons = 512,
                              .heads = 16,
                              .kv_heads = 2,
                              .head_size = 256,
                              .vocabulary = 248320,
                              .max_context = 32768,
                              .experts = 256,
                              .experts_used = 8,
                              .delta_heads = 16,
                              .delta_size = 128,
                              .attention_interval = 4};

// "8b", "35b-a3b" and so on; or "small" and "small-moe", which the stand-in driver runs quickly.
TinyShape shape_named(std::string_view name);

struct GeneratedPacking {
  double fine_share = 1;
  float lambda = 0.004F;
  bool with_codes = true;  // without them it is good for planning only, and takes almost no memory
};
constexpr GeneratedPacking usual_packing{.fine_share = 0.25, .lambda = 0.008F};  // about as in a real default pack

// A packed model of any size, made without a source: random codes, with scales that make some rows hotter than
// others, and frequencies to match. It gives realistic traffic and meaningless text. Its routers have no favourites.
class GeneratedModel {
 public:
  GeneratedModel(const TinyShape& shape, const GeneratedPacking& packing);
  GeneratedModel(const GeneratedModel&) = delete;

  const Model& model() const { return model_; }
  void write(const Path& path) const;

 private:
  void generate_layers(const GeneratedPacking& packing, unsigned seed);

  std::string config_;
  std::string tokenizer_;
  std::vector<PerProduct<std::vector<Buffer<std::byte>>>> matrices_;  // [layers, products, experts]
  Buffer<std::byte> embedding_;
  Buffer<std::byte> head_;
  Model model_;
};

}  // namespace hotrow::test
