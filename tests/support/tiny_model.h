#pragma once

#include <string>
#include <vector>

#include "runtime/model/model.h"
#include "scheduler/packing/packer.h"

// Small random models, for tests that need a whole one.
namespace hotrow::test {

// The defaults are ragged on purpose: no size fills a whole tile.
struct TinyShape {
  size_t layers = 2;
  size_t width = 72;
  size_t neurons = 150;
  size_t heads = 6;
  size_t kv_heads = 2;
  size_t head_size = 20;
  size_t vocabulary = 301;  // at least 256: token n is byte n, and the rest have no text
  size_t max_context = 256;
  size_t experts = 0;  // 0 makes a llama, and more a granitemoe
  size_t experts_used = 0;
  bool tied_head = false;
  bool biases = false;  // on every matrix but the experts'
  std::string activation = "silu";
  WeightType type = WeightType::bf16;
  unsigned seed = 1;
  size_t shared_experts = 0;  // with these it is a glm4_moe: one dense layer, then sigmoid routers with three groups
  size_t window = 0;          // for a stored model only
  size_t delta_heads = 0;     // with these key heads it is a Qwen3.5, whose experts have a gated shared one
  size_t delta_size = 0;      // of their keys and values; 0 for two ragged sizes
  size_t attention_interval = 2;  // in a Qwen3.5, the last of every so many layers attends

  bool is_hybrid() const { return delta_heads > 0; }
  bool is_recurrent(size_t layer) const { return is_hybrid() && (layer + 1) % attention_interval != 0; }
  DeltaNetSpec delta_net() const;
  size_t rope_size() const { return head_size < 256 ? head_size / 2 : 64; }  // in a Qwen3.5
};

// The text of config.json and of tokenizer.json.
std::string tiny_config(const TinyShape& shape);
std::string tiny_tokenizer();

// Writes config.json, tokenizer.json and model.safetensors. Every layer moves the logits, and each gate has one weight
// so large that packing keeps its row exact (given about 100 neurons or more).
void write_tiny_model(const Path& folder, const TinyShape& shape);

// Packs `folder` to `target` on one thread, without the user's cache, and opens the result. The default options keep
// every fine row, and never fail for quality.
Model pack_tiny_model(const Path& folder, const Path& target, const PackOptions& options = {.bits = 32});

std::vector<Token> random_tokens(size_t count, size_t vocabulary, unsigned seed);

}  // namespace hotrow::test
