#pragma once

#include <array>
#include <string_view>
#include <vector>

namespace hotrow {

// The products of a layer, in the order that they run. Matrices that share an input are one product.
enum class Role { qkv, attention_out, gate_up, down };
constexpr std::array roles = {Role::qkv, Role::attention_out, Role::gate_up, Role::down};
constexpr std::array<std::string_view, roles.size()> role_names = {"qkv", "attention_out", "gate_up", "down"};

template <class T>
struct PerRole : std::array<T, roles.size()> {
  T& operator[](Role role) { return this->at(static_cast<size_t>(role)); }
  const T& operator[](Role role) const { return this->at(static_cast<size_t>(role)); }
};

enum class Dim { model, queries, keys, neurons, gate_and_up };

// A source tensor that holds some of a product's outputs. Experts are stacked along a first axis.
struct TensorSpec {
  Role role;
  std::string_view name;  // under "model.layers.N."
  Dim outputs;
};

// One way in which a model's layers are named on disk.
struct TensorNames {
  std::vector<TensorSpec> matrices;
  std::string_view router;
};

struct Architecture {
  std::string_view name;  // config.json's model_type
  bool has_experts = false;
  bool has_multipliers = false;  // Granite's scales on embeddings, attention scores, branches and logits
  std::vector<TensorNames> namings;
};

const std::vector<Architecture>& architectures();

}  // namespace hotrow
