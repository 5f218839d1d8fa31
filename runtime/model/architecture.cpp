#include "runtime/model/architecture.h"

namespace hotrow {
namespace {

TensorNames with_attention(std::vector<TensorSpec> ffn, std::string_view router = {}) {
  ffn.insert(ffn.begin(), {{Role::qkv, "self_attn.q_proj.weight", Dim::queries},
                           {Role::qkv, "self_attn.k_proj.weight", Dim::keys},
                           {Role::qkv, "self_attn.v_proj.weight", Dim::keys},
                           {Role::attention_out, "self_attn.o_proj.weight", Dim::model}});
  return {ffn, router};
}

}  // namespace

const std::vector<Architecture>& architectures() {
  static const std::vector<Architecture> table = {
      {.name = "llama",
       .namings = {with_attention({{Role::gate_up, "mlp.gate_proj.weight", Dim::neurons},
                                   {Role::gate_up, "mlp.up_proj.weight", Dim::neurons},
                                   {Role::down, "mlp.down_proj.weight", Dim::model}})}},
      {.name = "granitemoe",
       .has_experts = true,
       .has_multipliers = true,
       .namings = {with_attention({{Role::gate_up, "block_sparse_moe.input_linear.weight", Dim::gate_and_up},
                                   {Role::down, "block_sparse_moe.output_linear.weight", Dim::model}},
                                  "block_sparse_moe.router.layer.weight"),
                   with_attention({{Role::gate_up, "block_sparse_moe.experts.gate_up_proj", Dim::gate_and_up},
                                   {Role::down, "block_sparse_moe.experts.down_proj", Dim::model}},
                                  "block_sparse_moe.router.weight")}},
  };
  return table;
}

}  // namespace hotrow
