#include "runtime/model/tensors.h"

namespace hotrow {
namespace {

using MatrixNamings = BySource<std::vector<MatrixNaming>>;
using enum MatrixNaming::Layout;

size_t model_width(const LayerSpec& layer) { return layer.width; }
size_t norm_bias_size(const LayerSpec& layer) { return layer.has_norm_biases ? layer.width : 0; }
size_t output_norm_size(const LayerSpec& layer) { return layer.has_output_norms ? layer.width : 0; }

template <Dim All>
size_t qk_norm_size(const LayerSpec& layer) {
  if (layer.is_recurrent()) return 0;
  const AttentionSpec& attention = layer.attention();
  if (attention.qk_norm == QkNorm::none) return 0;
  return attention.qk_norm == QkNorm::each_head ? attention.head_size : size_of(All, layer, 0);
}

size_t null_logits_size(const LayerSpec& layer) {
  return !layer.is_recurrent() && layer.attention().has_null_logits ? layer.attention().heads : 0;
}

size_t convolution_size(const LayerSpec& layer) {
  return layer.is_recurrent() ? layer.delta_net().taps * layer.delta_net().channels() : 0;
}

template <size_t DeltaNetSpec::*Size>
size_t delta_net_size(const LayerSpec& layer) {
  return layer.is_recurrent() ? layer.delta_net().*Size : 0;
}

size_t shared_gate_size(const LayerSpec& layer) { return layer.ffns.back().has_output_gate ? layer.width : 0; }

template <bool RouterRule::*Has>
size_t expert_bias_size(const LayerSpec& layer) {
  return layer.router().*Has ? layer.router().experts : 0;
}

std::vector<VectorTensor> vector_tensors() {
  return {
      // A Falcon with two norms gives attn_norm to the FFN.
      {.vector = Vector::attention_norm,
       .name = "attention_norm",
       .size = model_width,
       .names = {.folder = {"ln_attn", "ln_1", "self_attn_layer_norm", "input_layernorm"},
                 .gguf = {"attn_norm_2", "attn_norm"}},
       .is_norm = true},
      {.vector = Vector::attention_norm_bias,
       .name = "attention_norm_bias",
       .size = norm_bias_size,
       .bias_of = Vector::attention_norm},
      {.vector = Vector::ffn_norm,
       .name = "ffn_norm",
       .size = model_width,
       .names = {.folder = {"ln_mlp", "ln_2", "final_layer_norm", "pre_feedforward_layernorm",
                            "post_attention_layernorm"},
                 .gguf = {"attn_norm", "ffn_norm", "post_attention_norm", "ffn_norm"}},
       .is_norm = true},
      {.vector = Vector::ffn_norm_bias, .name = "ffn_norm_bias", .size = norm_bias_size, .bias_of = Vector::ffn_norm},
      {.vector = Vector::attention_out_norm,
       .name = "attention_out_norm",
       .size = output_norm_size,
       .names = {.folder = {"post_attention_layernorm"}, .gguf = {"post_attention_norm"}},
       .is_norm = true},
      {.vector = Vector::ffn_out_norm,
       .name = "ffn_out_norm",
       .size = output_norm_size,
       .names = {.folder = {"post_feedforward_layernorm"}, .gguf = {"post_ffw_norm"}},
       .is_norm = true},
      {.vector = Vector::query_norm,
       .name = "query_norm",
       .size = qk_norm_size<Dim::queries>,
       .names = {.folder = {"self_attn.q_norm"}, .gguf = {"attn_q_norm"}},
       .is_norm = true},
      {.vector = Vector::key_norm,
       .name = "key_norm",
       .size = qk_norm_size<Dim::keys>,
       .names = {.folder = {"self_attn.k_norm"}, .gguf = {"attn_k_norm"}},
       .is_norm = true},
      {.vector = Vector::null_logits,
       .name = "sink_logits",
       .size = null_logits_size,
       .names = {.folder = {"self_attn.sinks"}, .gguf = {"attn_sinks"}}},
      {.vector = Vector::convolution,
       .name = "convolution",
       .size = convolution_size,
       .names = {.folder = {"linear_attn.conv1d"}, .gguf = {"ssm_conv1d"}},
       .form = VectorTensor::by_channel},
      {.vector = Vector::decay_rate,
       .name = "decay_rate",
       .size = delta_net_size<&DeltaNetSpec::value_heads>,
       .names = {.folder = {"linear_attn.A_log"}, .gguf = {"ssm_a"}},
       .form = VectorTensor::negated_log},
      {.vector = Vector::time_step_bias,
       .name = "time_step_bias",
       .size = delta_net_size<&DeltaNetSpec::value_heads>,
       .names = {.folder = {"linear_attn.dt_bias"}, .gguf = {"ssm_dt.bias"}}},
      // Unlike the model's other norms, it is stored as it is used.
      {.vector = Vector::state_norm,
       .name = "state_norm",
       .size = delta_net_size<&DeltaNetSpec::value_size>,
       .names = {.folder = {"linear_attn.norm"}, .gguf = {"ssm_norm"}}},
      {.vector = Vector::shared_gate,
       .name = "shared_gate",
       .size = shared_gate_size,
       .names = {.folder = {"mlp.shared_expert_gate"}, .gguf = {"ffn_gate_inp_shexp"}}},
      {.vector = Vector::router_bias,
       .name = "router_bias",
       .size = expert_bias_size<&RouterRule::has_logit_bias>,
       .names = {.folder = {"mlp.router.bias"}, .gguf = {"ffn_gate_inp.bias"}}},
      {.vector = Vector::selection_bias,
       .name = "selection_bias",
       .size = expert_bias_size<&RouterRule::has_selection_bias>,
       .names = {.folder = {"block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias",
                            "mlp.gate.e_score_correction_bias"},
                 .gguf = {"exp_probs_b.bias"}}},
  };
}

std::vector<OuterTensor> outer_tensors() {
  using Shape = std::array<size_t, 2>;
  return {
      {.name = "positions",
       .matrix = &Model::positions,
       .shape =
           [](const ModelConfig& config) {
             if (config.positions != Positions::learned) return Shape();
             return Shape{config.architecture->position_offset + config.max_context, config.width};
           },
       .names = {.folder = {"wpe", "embed_positions"}, .gguf = {"position_embd"}}},
      {.name = "project_in",
       .matrix = &Model::project_in,
       .shape =
           [](const ModelConfig& config) {
             return config.vocabulary_width != config.width ? Shape{config.width, config.vocabulary_width} : Shape();
           },
       .names = {.folder = {"project_in"}, .gguf = {"project_in"}}},
      {.name = "project_out",
       .matrix = &Model::project_out,
       .shape =
           [](const ModelConfig& config) {
             return config.vocabulary_width != config.width ? Shape{config.vocabulary_width, config.width} : Shape();
           },
       .names = {.folder = {"project_out"}, .gguf = {"project_out"}}},
  };
}

MatrixTensor gate_up_tensor(std::string_view name, MatrixNamings namings) {
  return {.name = name,
          .from = Port::residual,
          .to = Port::neurons,
          .inputs = Dim::width,
          .outputs = {Dim::gates, Dim::neurons},
          .bias = BiasGroup::ffn,
          .namings = std::move(namings)};
}

MatrixTensor down_tensor(std::string_view name, MatrixNamings namings) {
  return {.name = name,
          .from = Port::neurons,
          .to = Port::residual,
          .inputs = Dim::neurons,
          .outputs = {Dim::width},
          .bias = BiasGroup::ffn,
          .namings = std::move(namings)};
}

MatrixTensor qkv_tensor() {
  return {.name = "qkv",
          .from = Port::residual,
          .to = Port::mixer,
          .inputs = Dim::width,
          .outputs = {Dim::queries, Dim::keys, Dim::keys},
          .bias = BiasGroup::qkv,
          .namings = {.folder = {{{"self_attn.qkv_proj"}},
                                 {{"self_attention.query_key_value"}, by_kv_head},
                                 {{"attn.c_attn"}, transposed},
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

MatrixTensor delta_in_tensor() {
  return {.name = "delta_in",
          .from = Port::residual,
          .to = Port::mixer,
          .inputs = Dim::width,
          .outputs = {Dim::delta_keys, Dim::delta_keys, Dim::delta_values, Dim::delta_values, Dim::delta_heads,
                      Dim::delta_heads},
          .bias = BiasGroup::ffn,
          .namings = delta_in_namings()};
}

MatrixTensor delta_out_tensor() {
  return {.name = "delta_out",
          .from = Port::mixer,
          .to = Port::residual,
          .inputs = Dim::delta_values,
          .outputs = {Dim::width},
          .bias = BiasGroup::ffn,
          .namings = {.folder = {MatrixNaming{{"linear_attn.out_proj"}}}, .gguf = {MatrixNaming{{"ssm_out"}}}}};
}

MatrixTensor attention_out_tensor() {
  return {.name = "attention_out",
          .from = Port::mixer,
          .to = Port::residual,
          .inputs = Dim::queries,
          .outputs = {Dim::width},
          .bias = BiasGroup::attention_out,
          .namings = {.folder = {{{"self_attn.out_proj"}},
                                 {{"self_attention.dense"}},
                                 {{"attn.c_proj"}, transposed},
                                 {{"self_attn.o_proj"}}},
                      .gguf = {{{"attn_out"}}, {{"attn_output"}}}}};
}

FfnTensors dense_ffn_tensors() {
  return {
      gate_up_tensor("gate_up", {.folder = {{{"mlp.gate_up_proj"}},
                                            {{"mlp.dense_h_to_4h"}},
                                            {{"mlp.c_fc"}, transposed},
                                            {{"fc1"}},
                                            {{"mlp.gate_proj", "mlp.up_proj"}}},
                                 .gguf = {{{"ffn_gate", "ffn_up"}}, {{"ffn_up"}}}}),
      down_tensor("down",
                  {.folder = {{{"mlp.dense_4h_to_h"}}, {{"mlp.c_proj"}, transposed}, {{"fc2"}}, {{"mlp.down_proj"}}},
                   .gguf = {MatrixNaming{{"ffn_down"}}}})};
}

FfnTensors expert_tensors() {
  return {gate_up_tensor(
              "gate_up",
              {.folder = {{{"block_sparse_moe.input_linear"}},
                          {{"block_sparse_moe.experts.gate_up_proj"}},
                          {{"block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"}},
                          {{"mlp.experts.gate_up_proj"}},
                          {{"mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"}}},
               .gguf = {{{"ffn_gate_up_exps"}}, {{"ffn_gate.{}", "ffn_up.{}"}}, {{"ffn_gate_exps", "ffn_up_exps"}}}}),
          down_tensor("down", {.folder = {{{"block_sparse_moe.output_linear"}},
                                          {{"block_sparse_moe.experts.down_proj"}},
                                          {{"block_sparse_moe.experts.{}.w2"}},
                                          {{"mlp.experts.down_proj"}},
                                          {{"mlp.experts.{}.down_proj"}}},
                               .gguf = {{{"ffn_down.{}"}}, {{"ffn_down_exps"}}}})};
}

FfnTensors shared_expert_tensors() {
  return {
      gate_up_tensor("shared_gate_up", {.folder = {{{"mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"}},
                                                   {{"mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"}}},
                                        .gguf = {MatrixNaming{{"ffn_gate_shexp", "ffn_up_shexp"}}}}),
      down_tensor("shared_down", {.folder = {MatrixNaming{{"mlp.shared_expert.down_proj"}},
                                             MatrixNaming{{"mlp.shared_experts.down_proj"}}},
                                  .gguf = {MatrixNaming{{"ffn_down_shexp"}}}})};
}

}  // namespace

size_t size_of(Dim dim, const LayerSpec& layer, size_t ffn) {
  switch (dim) {
    case Dim::queries:
      return layer.attention().queries();
    case Dim::keys:
      return layer.attention().keys();
    case Dim::gated_queries:
      return 2 * layer.attention().queries();
    case Dim::delta_keys:
      return layer.delta_net().keys();
    case Dim::delta_values:
      return layer.delta_net().values();
    case Dim::delta_heads:
      return layer.delta_net().value_heads;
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
      .embedding = {.folder = {"word_embeddings", "wte", "embed_tokens"}, .gguf = {"token_embd"}},
      .head = {.folder = {"language_model.lm_head", "lm_head"}, .gguf = {"output"}},
      .final_norm = {.folder = {"ln_f", "final_layer_norm", "norm"}, .gguf = {"output_norm"}},
      .outer = outer_tensors(),
      .layers = {.folder = {"h", "layers"}, .gguf = {"blk"}},
      .vectors = vector_tensors(),
      .router = {.folder = {"block_sparse_moe.router.layer", "block_sparse_moe.router", "block_sparse_moe.gate",
                            "mlp.router", "mlp.gate"},
                 .gguf = {"ffn_gate_inp"}},
      .qkv = qkv_tensor(),
      .gated_qkv = gated_qkv_tensor(),
      .attention_out = attention_out_tensor(),
      .delta_in = delta_in_tensor(),
      .delta_out = delta_out_tensor(),
      .dense_ffn = dense_ffn_tensors(),
      .experts = expert_tensors(),
      .shared_expert = shared_expert_tensors()};
  return registry;
}

}  // namespace hotrow
