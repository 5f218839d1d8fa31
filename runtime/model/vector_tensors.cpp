#include "runtime/model/tensor_lists.h"

namespace hotrow {
namespace {

size_t mixer_norm_size(const LayerSpec& layer) { return layer.has_mixer() ? layer.residual_floats() : 0; }
size_t ffn_norm_size(const LayerSpec& layer) { return layer.ffns.empty() ? 0 : layer.residual_floats(); }
size_t norm_bias_size(const LayerSpec& layer) { return layer.has_norm_biases ? layer.width : 0; }
size_t output_norm_size(const LayerSpec& layer) { return layer.has_output_norms ? layer.width : 0; }

size_t expert_norm_size(const LayerSpec& layer) { return layer.has_expert_norms ? layer.width : 0; }
size_t output_scale_size(const LayerSpec& layer) { return layer.has_output_scale ? 1 : 0; }

size_t embedding_norm_size(const LayerSpec& layer) {
  return std::ranges::any_of(layer.ffns, &FfnSpec::takes_embedding) ? layer.width : 0;
}

size_t expert_scale_size(const LayerSpec& layer) {
  return std::ranges::any_of(layer.ffns, &FfnSpec::has_expert_scales) ? layer.router().experts : 0;
}

size_t value_norm_size(const LayerSpec& layer) {
  return layer.attention().has_value_norm ? layer.attention().head_size : 0;
}

template <Dim All>
size_t qk_norm_size(const LayerSpec& layer) {
  const AttentionSpec& attention = layer.attention();
  if (attention.qk_norm == QkNorm::none) return 0;
  const size_t all = size_of(All, layer, 0);
  return attention.qk_norm == QkNorm::each_head ? std::min(attention.head_size, all) : all;
}

size_t query_rank(const LayerSpec& layer) { return layer.latent_attention().query_rank; }
size_t latent_size(const LayerSpec& layer) { return layer.attention().latent_size; }

size_t null_logits_size(const LayerSpec& layer) {
  return layer.attention().has_null_logits ? layer.attention().heads : 0;
}

size_t index_norm_size(const LayerSpec& layer) { return layer.attention().indexer.size; }
size_t ngram_norm_size(const LayerSpec& layer) { return layer.ngram_convolution().channels; }
size_t ngram_convolution_size(const LayerSpec& layer) {
  return layer.ngram_convolution().taps * ngram_norm_size(layer);
}

size_t convolution_size(const LayerSpec& layer) { return layer.convolution().taps * layer.convolution().channels; }

size_t convolution_bias_size(const LayerSpec& layer) {
  return layer.convolution().has_bias ? layer.convolution().channels : 0;
}

size_t mamba_heads(const LayerSpec& layer) {
  return std::holds_alternative<MambaSpec>(layer.mixer) ? layer.mamba().heads : 0;
}

size_t decaying_heads(const LayerSpec& layer) {
  return std::holds_alternative<DeltaNetSpec>(layer.mixer) ? layer.delta_net().value_heads : mamba_heads(layer);
}

size_t state_norm_size(const LayerSpec& layer) {
  if (std::holds_alternative<MambaSpec>(layer.mixer)) return layer.mamba().values();
  return std::holds_alternative<DeltaNetSpec>(layer.mixer) ? layer.delta_net().value_size : 0;
}

size_t shared_gate_size(const LayerSpec& layer) {
  return std::ranges::any_of(layer.ffns, &FfnSpec::has_output_gate) ? layer.width : 0;
}

template <bool RouterRule::*Has>
size_t expert_bias_size(const LayerSpec& layer) {
  return layer.router().*Has ? layer.router().experts : 0;
}

}  // namespace

std::vector<VectorTensor> vector_tensors() {
  return {
      // A Falcon with two norms gives attn_norm to the FFN.
      {.vector = Vector::attention_norm,
       .name = "attention_norm",
       .size = mixer_norm_size,
       .names = {.folder = {"ln_attn", "ln_1", "self_attn_layer_norm", "norm", "operator_norm",
                            "attn_hyper_connection.hc_norm", "input_layernorm"},
                 .gguf = {"attn_norm_2", "hc_attn_norm", "attn_norm"}},
       .is_norm = true},
      {.vector = Vector::attention_norm_bias,
       .name = "attention_norm_bias",
       .size = norm_bias_size,
       .bias_of = Vector::attention_norm},
      {.vector = Vector::ffn_norm,
       .name = "ffn_norm",
       .size = ffn_norm_size,
       .names = {.folder = {"ln_mlp", "ln_2", "final_layer_norm", "norm", "ffn_norm", "pre_feedforward_layernorm",
                            "mlp_hyper_connection.hc_norm", "post_attention_layernorm"},
                 .gguf = {"attn_norm", "ffn_norm", "post_attention_norm", "hc_ffn_norm", "ffn_norm"}},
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
      {.vector = Vector::router_norm,
       .name = "router_norm",
       .size = expert_norm_size,
       .names = {.folder = {"router.scale"}, .gguf = {"ffn_gate_inp.scale"}},
       .form = VectorTensor::times_root_size},
      {.vector = Vector::experts_norm,
       .name = "experts_norm",
       .size = expert_norm_size,
       .names = {.folder = {"pre_feedforward_layernorm_2"}, .gguf = {"pre_ffw_norm_2"}},
       .is_norm = true},
      {.vector = Vector::experts_out_norm,
       .name = "experts_out_norm",
       .size = expert_norm_size,
       .names = {.folder = {"post_feedforward_layernorm_2"}, .gguf = {"post_ffw_norm_2"}},
       .is_norm = true},
      {.vector = Vector::shared_out_norm,
       .name = "shared_out_norm",
       .size = expert_norm_size,
       .names = {.folder = {"post_feedforward_layernorm_1"}, .gguf = {"post_ffw_norm_1"}},
       .is_norm = true},
      {.vector = Vector::embedding_out_norm,
       .name = "embedding_out_norm",
       .size = embedding_norm_size,
       .names = {.folder = {"post_per_layer_input_norm"}, .gguf = {"post_norm"}},
       .is_norm = true},
      {.vector = Vector::output_scale,
       .name = "output_scale",
       .size = output_scale_size,
       .names = {.folder = {"layer_scalar"}, .gguf = {"layer_output_scale"}}},
      {.vector = Vector::query_norm,
       .name = "query_norm",
       .size = qk_norm_size<Dim::queries>,
       .names = {.folder = {"self_attn.q_layernorm", "self_attn.q_norm"}, .gguf = {"attn_q_norm"}},
       .is_norm = true},
      {.vector = Vector::key_norm,
       .name = "key_norm",
       .size = qk_norm_size<Dim::keys>,
       .names = {.folder = {"self_attn.k_layernorm", "self_attn.k_norm"}, .gguf = {"attn_k_norm"}},
       .is_norm = true},
      {.vector = Vector::value_norm, .name = "value_norm", .size = value_norm_size, .form = VectorTensor::absent},
      {.vector = Vector::query_rank_norm,
       .name = "query_rank_norm",
       .size = query_rank,
       .names = {.folder = {"self_attn.q_a_layernorm"}, .gguf = {"attn_q_a_norm"}},
       .is_norm = true},
      {.vector = Vector::latent_norm,
       .name = "latent_norm",
       .size = latent_size,
       .names = {.folder = {"self_attn.kv_a_layernorm"}, .gguf = {"attn_kv_a_norm"}},
       .is_norm = true},
      {.vector = Vector::null_logits,
       .name = "sink_logits",
       .size = null_logits_size,
       .names = {.folder = {"self_attn.sinks"}, .gguf = {"attn_sinks"}}},
      {.vector = Vector::index_query_norm,
       .name = "index_query_norm",
       .size = index_norm_size,
       .names = {.folder = {"self_attn.indexer.q_layernorm"}, .gguf = {"indexer.q_norm"}},
       .is_norm = true},
      {.vector = Vector::index_key_norm,
       .name = "index_key_norm",
       .size = index_norm_size,
       .names = {.folder = {"self_attn.indexer.k_layernorm"}, .gguf = {"indexer.k_norm"}},
       .is_norm = true},
      {.vector = Vector::ngram_key_norm,
       .name = "ngram_key_norm",
       .size = ngram_norm_size,
       .names = {.folder = {"ple.norm_key"}, .gguf = {"ple_norm_key"}},
       .is_norm = true},
      {.vector = Vector::ngram_stream_norm,
       .name = "ngram_stream_norm",
       .size = ngram_norm_size,
       .names = {.folder = {"ple.norm_query"}, .gguf = {"ple_norm_query"}},
       .is_norm = true},
      {.vector = Vector::ngram_gated_norm,
       .name = "ngram_gated_norm",
       .size = ngram_norm_size,
       .names = {.folder = {"ple.norm_conv"}, .gguf = {"ple_norm_conv"}},
       .is_norm = true},
      {.vector = Vector::ngram_convolution,
       .name = "ngram_convolution",
       .size = ngram_convolution_size,
       .names = {.folder = {"ple.conv1d"}, .gguf = {"ple_conv1d"}},
       .form = VectorTensor::dilated},
      {.vector = Vector::convolution,
       .name = "convolution",
       .size = convolution_size,
       .names = {.folder = {"conv.conv", "mamba.conv1d", "mixer.conv1d", "linear_attn.conv1d"},
                 .gguf = {"shortconv.conv", "ssm_conv1d"}},
       .form = VectorTensor::by_channel},
      {.vector = Vector::convolution_bias,
       .name = "convolution_bias",
       .size = convolution_bias_size,
       .bias_of = Vector::convolution},
      {.vector = Vector::skip,
       .name = "skip",
       .size = mamba_heads,
       .names = {.folder = {"mamba.D", "mixer.D"}, .gguf = {"ssm_d"}}},
      {.vector = Vector::decay_rate,
       .name = "decay_rate",
       .size = decaying_heads,
       .names = {.folder = {"mamba.A_log", "mixer.A_log", "linear_attn.A_log"}, .gguf = {"ssm_a"}},
       .form = VectorTensor::negated_log},
      {.vector = Vector::time_step_bias,
       .name = "time_step_bias",
       .size = decaying_heads,
       .names = {.folder = {"mamba.dt_bias", "mixer.dt_bias", "linear_attn.dt_bias"}, .gguf = {"ssm_dt.bias"}}},
      // Unlike Qwen's other norms, it is stored as it is used.
      {.vector = Vector::state_norm,
       .name = "state_norm",
       .size = state_norm_size,
       .names = {.folder = {"mamba.norm", "mixer.norm", "linear_attn.norm"}, .gguf = {"ssm_norm"}},
       .form = VectorTensor::by_group},
      {.vector = Vector::shared_gate,
       .name = "shared_gate",
       .size = shared_gate_size,
       .names = {.folder = {"mlp.shared_expert_gate"}, .gguf = {"ffn_gate_inp_shexp"}}},
      {.vector = Vector::expert_scale,
       .name = "expert_scale",
       .size = expert_scale_size,
       .names = {.folder = {"router.per_expert_scale"}, .gguf = {"ffn_down_exps.scale"}}},
      {.vector = Vector::router_bias,
       .name = "router_bias",
       .size = expert_bias_size<&RouterRule::has_logit_bias>,
       .names = {.folder = {"mlp.router.bias"}, .gguf = {"ffn_gate_inp.bias"}}},
      {.vector = Vector::selection_bias,
       .name = "selection_bias",
       .size = expert_bias_size<&RouterRule::has_selection_bias>,
       .names = {.folder = {"block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias",
                            "mixer.gate.e_score_correction_bias", "feed_forward.expert_bias",
                            "mlp.gate.e_score_correction_bias"},
                 .gguf = {"exp_probs_b.bias"}}},
  };
}

}  // namespace hotrow
