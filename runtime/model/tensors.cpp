#include "runtime/model/tensors.h"

#include "runtime/model/tensor_lists.h"

namespace hotrow {
namespace {

using MatrixNamings = BySource<std::vector<MatrixNaming>>;
using enum MatrixNaming::Layout;

MatrixTensor gate_up_tensor(std::string_view name, MatrixNamings namings) {
  return {.name = name,
          .from = Port::residual,
          .to = Port::neurons,
          .inputs = Dim::ffn_width,
          .outputs = {Dim::gates, Dim::neurons},
          .bias = BiasGroup::ffn,
          .namings = std::move(namings)};
}

MatrixTensor down_tensor(std::string_view name, MatrixNamings namings) {
  return {.name = name,
          .from = Port::neurons,
          .to = Port::residual,
          .inputs = Dim::neurons,
          .outputs = {Dim::ffn_width},
          .bias = BiasGroup::ffn,
          .namings = std::move(namings)};
}

MatrixTensor qkv_tensor() {
  return {.name = "qkv",
          .from = Port::residual,
          .to = Port::mixer,
          .inputs = Dim::width,
          .outputs = {Dim::queries, Dim::keys, Dim::values},
          .bias = BiasGroup::qkv,
          .namings = {.folder = {{{"self_attn.qkv_proj"}},
                                 {{"self_attention.query_key_value"}, by_kv_head},
                                 {{"attn.c_attn"}, transposed},
                                 {{"mixer.q_proj", "mixer.k_proj", "mixer.v_proj"}},
                                 {{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}}},
                      .gguf = {{{"attn_qkv"}}, {{"attn_q", "attn_k", "attn_v"}}}}};
}

MatrixTensor gated_qkv_tensor() {
  MatrixTensor tensor = qkv_tensor();
  tensor.outputs.front() = Dim::gated_queries;
  tensor.namings = {
      .folder = {MatrixNaming{{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}, gate_after_each_query}},
      .gguf = {{{"attn_qkv"}, gate_after_each_query}, {{"attn_q", "attn_k", "attn_v"}, gate_after_each_query}}};
  return tensor;
}

MatrixTensor indexed_qkv_tensor() {
  MatrixTensor tensor = gated_qkv_tensor();
  tensor.outputs.insert(tensor.outputs.end(), {Dim::index_queries, Dim::index_key});
  const MatrixNaming::Content one, two{.parts = 2}, three{.parts = 3};
  tensor.namings = {
      .folder = {{{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.indexer.index_qk_proj"},
                  gate_after_each_query,
                  {one, one, one, two}}},
      .gguf = {{{"attn_qkv", "indexer.q_proj", "indexer.k_proj"}, gate_after_each_query, {three, one, one}},
               {{"attn_q", "attn_k", "attn_v", "indexer.q_proj", "indexer.k_proj"}, gate_after_each_query}}};
  return tensor;
}

MatrixTensor latent_in_tensor() {
  MatrixTensor tensor = qkv_tensor();
  tensor.name = "latent_in";
  tensor.outputs = {Dim::latent_queries, Dim::latent_keys};
  tensor.namings = {.folder = {{{"self_attn.q_proj", "self_attn.kv_a_proj_with_mqa"}},
                               {{"self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"}}},
                    .gguf = {{{"attn_q", "attn_kv_a_mqa"}}, {{"attn_q_a", "attn_kv_a_mqa"}}}};
  return tensor;
}

MatrixNamings delta_in_namings() {
  using Content = MatrixNaming::Content;
  const Content qkv{.parts = 3}, grouped_qkvz{.parts = 4, .by_key_head = true},
      grouped_ba{.parts = 2, .by_key_head = true};
  return {.folder = {{.parts = {"linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"},
                      .contents = {grouped_qkvz, grouped_ba}},
                     {.parts = {"linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.in_proj_b",
                                "linear_attn.in_proj_a"},
                      .contents = {qkv, {}, {}, {}}}},
          .gguf = {{.parts = {"ssm_in", "ssm_ba"}, .contents = {grouped_qkvz, grouped_ba}},
                   {.parts = {"attn_qkv", "attn_gate", "ssm_ba"}, .contents = {qkv, {}, grouped_ba}},
                   {.parts = {"attn_qkv_gate", "ssm_beta_alpha"}, .contents = {{.parts = 4}, {.parts = 2}}},
                   {.parts = {"attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"}, .contents = {qkv, {}, {}, {}}}}};
}

MatrixTensor recurrence_in_tensor(std::string_view name, std::vector<Dim> outputs, MatrixNamings namings) {
  return {.name = name,
          .from = Port::residual,
          .to = Port::mixer,
          .inputs = Dim::width,
          .outputs = std::move(outputs),
          .bias = BiasGroup::recurrence,
          .namings = std::move(namings)};
}

MatrixTensor recurrence_out_tensor(std::string_view name, Dim inputs, MatrixNamings namings) {
  return {.name = name,
          .from = Port::mixer,
          .to = Port::residual,
          .inputs = inputs,
          .outputs = {Dim::width},
          .bias = BiasGroup::recurrence,
          .namings = std::move(namings)};
}

// For a product that is always one tensor.
MatrixNamings whole_tensor(const Names& in_folder, std::string_view in_gguf) {
  MatrixNamings namings{.gguf = {MatrixNaming{{in_gguf}}}};
  for (const std::string_view name : in_folder) namings.folder.push_back({{name}});
  return namings;
}

MatrixTensor attention_out_tensor() {
  return {.name = "attention_out",
          .from = Port::mixer,
          .to = Port::residual,
          .inputs = Dim::attended,
          .outputs = {Dim::width},
          .bias = BiasGroup::attention_out,
          .namings = {.folder = {{{"self_attn.out_proj"}},
                                 {{"self_attention.dense"}},
                                 {{"mixer.o_proj"}},
                                 {{"attn.c_proj"}, transposed},
                                 {{"self_attn.o_proj"}}},
                      .gguf = {{{"attn_out"}}, {{"attn_output"}}}}};
}

FfnTensors dense_ffn_tensors() {
  return {gate_up_tensor("gate_up", {.folder = {{{"mlp.gate_up_proj"}},
                                                {{"mlp.dense_h_to_4h"}},
                                                {{"mlp.c_fc"}, transposed},
                                                {{"fc1"}},
                                                {{"mixer.up_proj"}},
                                                {{"shared_mlp.input_linear"}},
                                                {{"feed_forward.w1", "feed_forward.w3"}},
                                                {{"mlp.gate_proj", "mlp.up_proj"}}},
                                     .gguf = {{{"ffn_gate", "ffn_up"}}, {{"ffn_up"}}}}),
          down_tensor("down", {.folder = {{{"mlp.dense_4h_to_h"}},
                                          {{"mlp.c_proj"}, transposed},
                                          {{"fc2"}},
                                          {{"mixer.down_proj"}},
                                          {{"shared_mlp.output_linear"}},
                                          {{"feed_forward.w2"}},
                                          {{"mlp.down_proj"}}},
                               .gguf = {MatrixNaming{{"ffn_down"}}}})};
}

FfnTensors expert_tensors() {
  return {gate_up_tensor(
              "gate_up",
              {.folder = {{{"block_sparse_moe.input_linear"}},
                          {{"block_sparse_moe.experts.gate_up_proj"}},
                          {{"block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"}},
                          {{"experts.gate_up_proj"}},
                          {{"mixer.experts.up_proj"}},
                          {{"mixer.experts.{}.up_proj"}},
                          {{"feed_forward.experts.gate_up_proj"}},
                          {{"feed_forward.experts.{}.w1", "feed_forward.experts.{}.w3"}},
                          {{"experts.{}.gate_proj", "experts.{}.up_proj"}},
                          {{"mlp.experts.gate_up_proj"}},
                          {{"mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"}}},
               .gguf = {{{"ffn_gate_up_exps"}}, {{"ffn_gate.{}", "ffn_up.{}"}}, {{"ffn_gate_exps", "ffn_up_exps"}}}}),
          down_tensor("down", {.folder = {{{"block_sparse_moe.output_linear"}},
                                          {{"block_sparse_moe.experts.down_proj"}},
                                          {{"block_sparse_moe.experts.{}.w2"}},
                                          {{"experts.down_proj"}},
                                          {{"mixer.experts.down_proj"}},
                                          {{"mixer.experts.{}.down_proj"}},
                                          {{"feed_forward.experts.down_proj"}},
                                          {{"feed_forward.experts.{}.w2"}},
                                          {{"experts.{}.down_proj"}},
                                          {{"mlp.experts.down_proj"}},
                                          {{"mlp.experts.{}.down_proj"}}},
                               .gguf = {{{"ffn_down.{}"}}, {{"ffn_down_exps"}}}})};
}

FfnTensors shared_expert_tensors() {
  return {
      gate_up_tensor("shared_gate_up", {.folder = {{{"mlp.gate_proj", "mlp.up_proj"}},
                                                   {{"shared_mlp.input_linear"}},
                                                   {{"mixer.shared_experts.up_proj"}},
                                                   {{"mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"}},
                                                   {{"mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"}}},
                                        .gguf = {{{"ffn_gate", "ffn_up"}}, {{"ffn_gate_shexp", "ffn_up_shexp"}}}}),
      down_tensor("shared_down", {.folder = {{{"mlp.down_proj"}},
                                             {{"shared_mlp.output_linear"}},
                                             {{"mixer.shared_experts.down_proj"}},
                                             {{"mlp.shared_expert.down_proj"}},
                                             {{"mlp.shared_experts.down_proj"}}},
                                  .gguf = {{{"ffn_down"}}, {{"ffn_down_shexp"}}}})};
}

FfnTensors embedding_ffn_tensors() {
  return {gate_up_tensor("embedding_gate", whole_tensor({"per_layer_input_gate"}, "inp_gate")),
          down_tensor("embedding_down", whole_tensor({"per_layer_projection"}, "proj"))};
}

}  // namespace

size_t size_of(Dim dim, const LayerSpec& layer, size_t ffn) {
  switch (dim) {
    case Dim::queries:
      return layer.attention().queries();
    case Dim::keys:
      return layer.attention().cache_source ? 0 : layer.attention().keys();
    case Dim::values:
      return layer.attention().values_from_keys ? 0 : size_of(Dim::keys, layer, ffn);
    case Dim::gated_queries:
      return 2 * layer.attention().queries();
    case Dim::attended:
      return layer.has_latents() ? layer.latent_attention().values() : layer.attention().queries();
    case Dim::index_queries:
      return layer.attention().indexer.queries();
    case Dim::index_key:
      return layer.attention().indexer.size;
    case Dim::latent_queries:
      return layer.latent_attention().first_latent();
    case Dim::latent_keys:
      return layer.attention().latent_size + layer.attention().head_size;
    case Dim::delta_keys:
      return layer.delta_net().keys();
    case Dim::delta_values:
      return layer.delta_net().values();
    case Dim::delta_heads:
      return layer.delta_net().value_heads;
    case Dim::mamba_values:
      return layer.mamba().values();
    case Dim::mamba_states:
      return 2 * layer.mamba().groups * layer.mamba().state_size;
    case Dim::mamba_heads:
      return layer.mamba().heads;
    case Dim::ffn_width:
      return layer.ffns[ffn].latent_size > 0 ? layer.ffns[ffn].latent_size : layer.width;
    case Dim::neurons:
      return layer.ffns[ffn].neurons;
    case Dim::gates:
      return layer.ffns[ffn].gated ? layer.ffns[ffn].neurons : 0;
    case Dim::width:
      break;
  }
  return layer.width;
}

const TensorRegistry& tensor_registry() {
  static const TensorRegistry registry{
      .embedding = {.folder = {"word_embeddings", "wte", "embeddings", "embed_tokens"}, .gguf = {"token_embd"}},
      .head = {.folder = {"language_model.lm_head", "lm_head"}, .gguf = {"output"}},
      .final_norm = {.folder = {"ln_f", "final_layer_norm", "norm_f", "embedding_norm",
                                "hyper_connection_mixer.hc_norm", "norm"},
                     .gguf = {"token_embd_norm", "output_hc_norm", "output_norm"}},
      .outer = outer_tensors(),
      .layers = {.folder = {"h", "layers"}, .gguf = {"blk"}},
      .vectors = vector_tensors(),
      .router = {.folder = {"block_sparse_moe.router.layer", "block_sparse_moe.router", "block_sparse_moe.gate",
                            "router.proj", "mixer.gate", "feed_forward.gate", "mlp.router", "mlp.gate"},
                 .gguf = {"ffn_gate_inp"}},
      .side = side_tensors(),
      .ngram_table = ngram_tensors(),
      .mtp = mtp_tensors(),
      .latent_up = {.folder = {"self_attn.kv_b_proj"}, .gguf = {"attn_kv_b"}},
      .qkv = qkv_tensor(),
      .gated_qkv = gated_qkv_tensor(),
      .indexed_qkv = indexed_qkv_tensor(),
      .latent_in = latent_in_tensor(),
      .attention_out = attention_out_tensor(),
      .delta_in = recurrence_in_tensor(
          "delta_in",
          {Dim::delta_keys, Dim::delta_keys, Dim::delta_values, Dim::delta_values, Dim::delta_heads, Dim::delta_heads},
          delta_in_namings()),
      .delta_out =
          recurrence_out_tensor("delta_out", Dim::delta_values, whole_tensor({"linear_attn.out_proj"}, "ssm_out")),
      .mamba_in =
          recurrence_in_tensor("mamba_in", {Dim::mamba_values, Dim::mamba_values, Dim::mamba_states, Dim::mamba_heads},
                               whole_tensor({"mamba.in_proj", "mixer.in_proj"}, "ssm_in")),
      .mamba_out = recurrence_out_tensor("mamba_out", Dim::mamba_values,
                                         whole_tensor({"mamba.out_proj", "mixer.out_proj"}, "ssm_out")),
      .convolution_in = recurrence_in_tensor("convolution_in", {Dim::width, Dim::width, Dim::width},
                                             whole_tensor({"conv.in_proj"}, "shortconv.in_proj")),
      .convolution_out =
          recurrence_out_tensor("convolution_out", Dim::width, whole_tensor({"conv.out_proj"}, "shortconv.out_proj")),
      .dense_ffn = dense_ffn_tensors(),
      .experts = expert_tensors(),
      .shared_expert = shared_expert_tensors(),
      .embedding_ffn = embedding_ffn_tensors(),
      .unused_with_cache_source = {.folder = {"self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm"},
                                   .gguf = {"attn_k", "attn_v", "attn_k_norm"}}};
  return registry;
}

}  // namespace hotrow
