#include "runtime/files/tensor_names.h"

namespace hotrow {
namespace {

TensorNames make_folder_names() {
  using enum MatrixNaming::Layout;
  TensorNames names{.embedding = {"word_embeddings", "wte", "embed_tokens"},
                    .positions = {"wpe", "embed_positions"},
                    .final_norm = {"ln_f", "final_layer_norm", "norm"},
                    .head = {"language_model.lm_head", "lm_head"},
                    .layers = {"h", "layers"},
                    .router = {"block_sparse_moe.router.layer", "block_sparse_moe.router", "block_sparse_moe.gate",
                               "mlp.router", "mlp.gate"}};
  names.vectors[Vector::attention_norm] = {"ln_attn", "ln_1", "self_attn_layer_norm", "input_layernorm"};
  names.vectors[Vector::ffn_norm] = {"ln_mlp", "ln_2", "final_layer_norm", "pre_feedforward_layernorm",
                                     "post_attention_layernorm"};
  names.vectors[Vector::attention_out_norm] = {"post_attention_layernorm"};
  names.vectors[Vector::ffn_out_norm] = {"post_feedforward_layernorm"};
  names.vectors[Vector::query_norm] = {"self_attn.q_norm"};
  names.vectors[Vector::key_norm] = {"self_attn.k_norm"};
  names.vectors[Vector::sink_logits] = {"self_attn.sinks"};
  names.matrices[Role::qkv] = {{{"self_attn.qkv_proj"}},
                               {{"self_attention.query_key_value"}, by_kv_head},
                               {{"attn.c_attn"}, transposed},
                               {{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}}};
  names.matrices[Role::attention_out] = {
      {{"self_attn.out_proj"}}, {{"self_attention.dense"}}, {{"attn.c_proj"}, transposed}, {{"self_attn.o_proj"}}};
  names.matrices[Role::gate_up] = {{{"mlp.gate_up_proj"}},
                                   {{"mlp.dense_h_to_4h"}},
                                   {{"mlp.c_fc"}, transposed},
                                   {{"fc1"}},
                                   {{"mlp.gate_proj", "mlp.up_proj"}}};
  names.matrices[Role::down] = {{{"mlp.dense_4h_to_h"}}, {{"mlp.c_proj"}, transposed}, {{"fc2"}}, {{"mlp.down_proj"}}};
  names.experts[Role::gate_up] = {{{"block_sparse_moe.input_linear"}},
                                  {{"block_sparse_moe.experts.gate_up_proj"}},
                                  {{"block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"}},
                                  {{"mlp.experts.gate_up_proj"}},
                                  {{"mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"}}};
  names.experts[Role::down] = {{{"block_sparse_moe.output_linear"}},
                               {{"block_sparse_moe.experts.down_proj"}},
                               {{"block_sparse_moe.experts.{}.w2"}},
                               {{"mlp.experts.down_proj"}},
                               {{"mlp.experts.{}.down_proj"}}};
  return names;
}

TensorNames make_gguf_names() {
  TensorNames names{.embedding = {"token_embd"},
                    .positions = {"position_embd"},
                    .final_norm = {"output_norm"},
                    .head = {"output"},
                    .layers = {"blk"},
                    .router = {"ffn_gate_inp"}};
  // A Falcon with two norms gives attn_norm to the FFN.
  names.vectors[Vector::attention_norm] = {"attn_norm_2", "attn_norm"};
  names.vectors[Vector::ffn_norm] = {"attn_norm", "ffn_norm", "post_attention_norm", "ffn_norm"};
  names.vectors[Vector::attention_out_norm] = {"post_attention_norm"};
  names.vectors[Vector::ffn_out_norm] = {"post_ffw_norm"};
  names.vectors[Vector::query_norm] = {"attn_q_norm"};
  names.vectors[Vector::key_norm] = {"attn_k_norm"};
  names.vectors[Vector::sink_logits] = {"attn_sinks"};
  names.matrices[Role::qkv] = {{{"attn_qkv"}}, {{"attn_q", "attn_k", "attn_v"}}};
  names.matrices[Role::attention_out] = {{{"attn_out"}}, {{"attn_output"}}};
  names.matrices[Role::gate_up] = {{{"ffn_gate", "ffn_up"}}, {{"ffn_up"}}};
  names.matrices[Role::down] = {{{"ffn_down"}}};
  names.experts[Role::gate_up] = {
      {{"ffn_gate_up_exps"}}, {{"ffn_gate.{}", "ffn_up.{}"}}, {{"ffn_gate_exps", "ffn_up_exps"}}};
  names.experts[Role::down] = {{{"ffn_down.{}"}}, {{"ffn_down_exps"}}};
  return names;
}

}  // namespace

const TensorNames& folder_tensor_names() {
  static const TensorNames names = make_folder_names();
  return names;
}

const TensorNames& gguf_tensor_names() {
  static const TensorNames names = make_gguf_names();
  return names;
}

}  // namespace hotrow
