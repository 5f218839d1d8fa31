#pragma once

#include "scheduler/check/random_model.h"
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

// About as in a real default pack.
const RandomWeights usual_packing{.mix = {{0.01, 0.3, 0.59, 0.1, 0}, Precision::four, Precision::four_and_four},
                                  .lambda = 0.008F};

class GeneratedModel : public RandomModel {
 public:
  GeneratedModel(const TinyShape& shape, const RandomWeights& weights) : RandomModel(tiny_config(shape), weights) {}

  // A pack, with the byte tokenizer.
  void write(const Path& path) const;
};

}  // namespace hotrow::test
