#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/base/token.h"
#include "runtime/model/activation.h"
#include "runtime/model/architecture.h"

namespace hotrow {

// A model's small text files by name: config.json, tokenizer.json and so on. A packed model carries them unchanged.
using Documents = std::map<std::string, std::string_view, std::less<>>;

constexpr size_t max_head_size = 256;
constexpr size_t max_experts = 1024;
constexpr size_t max_experts_used = 32;

struct ModelConfig {
  const Architecture* architecture = nullptr;
  size_t layers = 0;
  size_t width = 0;
  size_t neurons = 0;  // in the FFN, or in each expert
  size_t heads = 0;
  size_t kv_heads = 0;
  size_t head_size = 0;
  size_t vocabulary = 0;
  size_t max_context = 0;
  size_t experts = 1;  // a plain FFN counts as one expert that every token uses
  size_t experts_used = 1;
  bool tied_head = false;
  Activation activation = Activation::silu;
  float norm_epsilon = 0;
  float embedding_scale = 1;
  float attention_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;
  std::vector<float> rope_frequencies;  // [head_size / 2] radians for each position

  bool has_router() const { return architecture->has_experts; }
  bool routes(Role role) const { return has_router() && role >= Role::gate_up; }
  size_t size(Dim dim) const;
  size_t inputs(Role role) const;
  size_t outputs(Role role) const;
  size_t matrices(Role role) const { return role >= Role::gate_up ? experts : 1; }
  size_t uses_per_token(Role role) const { return role >= Role::gate_up ? experts_used : 1; }
  size_t layer_weights() const;         // in the matrices of all layers
  size_t active_layer_weights() const;  // those in the matrices that one token uses
  size_t parameters() const;
  double bits_per_parameter(uint64_t bytes) const {
    return 8.0 * static_cast<double>(bytes) / static_cast<double>(parameters());
  }
  // Writes head_size values: the cosines, then the sines.
  void rope_angles(size_t position, float* out) const;
  // The 16-bit keys and values of one layer that `tokens` tokens from `position` on attend to, counted for each.
  uint64_t kv_bytes_seen(size_t position, size_t tokens) const;
};

// Reads a config.json. `origin` names it in errors.
ModelConfig parse_config(std::string_view json, std::string_view origin);

// What the documents say ends an answer. They often disagree, so this is the union.
struct EndOfText {
  std::vector<Token> ids;
  std::vector<std::string> texts;  // tokens named by their text
};
EndOfText parse_end_of_text(const Documents& documents, std::string_view origin);

}  // namespace hotrow
