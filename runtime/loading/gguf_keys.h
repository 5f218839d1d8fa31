#pragma once

#include <map>
#include <optional>

#include "runtime/formats/gguf_header.h"

namespace hotrow {

constexpr double softmax_gating = 1, sigmoid_gating = 2;  // as expert_gating_func gives them

// The keys under a GGUF file's architecture, named without that prefix. They read as llama.cpp's converter writes them
// today: Ollama's names are understood, and what a converter is known to leave out or get wrong is amended.
class GgufKeys {
 public:
  explicit GgufKeys(const GgufHeader& header);

  const GgufHeader& header() const { return header_; }
  std::string_view architecture() const { return architecture_; }
  // As the file spells it, with the prefix.
  std::string full(std::string_view key) const;

  bool has(std::string_view key) const;
  // 0 if it is absent. A list must have the same number for every layer, but for those where it has 0.
  double number(std::string_view key) const;
  // One for each layer, from a list or a single number. A list may go on, for the blocks after the layers.
  std::vector<double> for_layers(std::string_view key, size_t layers) const;
  // With no fallback the key is required.
  size_t count(std::string_view key, size_t limit, size_t fallback = 0) const;
  // For a feature that hotrow lacks: an Error if the key has any other value.
  void require(std::string_view key, double supported) const;

  void replace(std::string_view key, double value);
  // Unless the file has the key.
  void assume(std::string_view key, double value);

 private:
  const GgufHeader& header_;
  std::string_view architecture_;
  std::map<std::string, double, std::less<>> amended_;
};

// Whether the tensor belongs to the part of a model that sees, which Ollama keeps in the same file.
bool is_vision_tensor(std::string_view name);

}  // namespace hotrow
