#include "runtime/model/tensors.h"

namespace hotrow {
namespace {

using MatrixNamings = BySource<std::vector<MatrixNaming>>;
using enum MatrixNaming::Layout;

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
size_t mixed_stream_floats(const LayerSpec& layer) { return layer.has_streams() ? layer.residual_floats() : 0; }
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
      {.name = "per_layer_table",
       .matrix = &Model::per_layer_table,
       .shape =
           [](const ModelConfig& config) {
             return Shape{config.per_layer.tokens, config.layers * config.per_layer.size};
           },
       .names = {.folder = {"embed_tokens_per_layer"}, .gguf = {"per_layer_token_embd"}}},
      {.name = "per_layer_projection",
       .matrix = &Model::per_layer_projection,
       .shape =
           [](const ModelConfig& config) {
             return Shape{config.layers * config.per_layer.size, config.width};
           },
       .names = {.folder = {"per_layer_model_projection"}, .gguf = {"per_layer_model_proj"}}},
      {.name = "per_layer_norm",
       .matrix = &Model::per_layer_norm,
       .shape =
           [](const ModelConfig& config) {
             return config.per_layer.size > 0 ? Shape{1, config.per_layer.size} : Shape();
           },
       .names = {.folder = {"per_layer_projection_norm"}, .gguf = {"per_layer_proj_norm"}},
       .is_vector = true},
      {.name = "head_streams_down",
       .matrix = &Model::head_streams_down,
       .shape =
           [](const ModelConfig& config) {
             return Shape{config.streams.rank, config.residual_floats()};
           },
       .names = {.folder = {"hyper_connection_mixer.input_mix_weight_down"}, .gguf = {"output_hc_down"}}},
      {.name = "head_streams_up",
       .matrix = &Model::head_streams_up,
       .shape =
           [](const ModelConfig& config) {
             return config.streams.rank > 0 ? Shape{config.residual_floats(), config.streams.rank} : Shape();
           },
       .names = {.folder = {"hyper_connection_mixer.input_mix_weight_up"}, .gguf = {"output_hc_up"}}},
  };
}

template <auto Group, auto Member>
DenseMatrix& side_in(Layer& layer) {
  return layer.*Group.*Member;
}

std::vector<SideTensor> latent_tensors() {
  return {{.name = "query_up",
           .in = side_in<&Layer::latent, &LatentMatrices::query_up>,
           .shape =
               [](const LayerSpec& layer) {
                 return std::array{layer.latent_attention().queries(), query_rank(layer)};
               },
           .names = {.folder = {"self_attn.q_b_proj"}, .gguf = {"attn_q_b"}}},
          {.name = "key_up",
           .in = side_in<&Layer::latent, &LatentMatrices::key_up>,
           .shape =
               [](const LayerSpec& layer) {
                 return std::array{layer.attention().heads * latent_size(layer), layer.latent_attention().key_size};
               },
           .names = {.gguf = {"attn_k_b"}},
           .by_head = true},
          {.name = "value_up",
           .in = side_in<&Layer::latent, &LatentMatrices::value_up>,
           .shape =
               [](const LayerSpec& layer) {
                 return std::array{layer.latent_attention().values(), latent_size(layer)};
               },
           .names = {.gguf = {"attn_v_b"}},
           .by_head = true}};
}

std::vector<SideTensor> expert_latent_tensors() {
  const auto down = [](const LayerSpec& layer) {
    return std::array{layer.expert_latent_size(), layer.expert_latent_size() > 0 ? layer.width : 0};
  };
  const auto up = [](const LayerSpec& layer) { return std::array{layer.width, layer.expert_latent_size()}; };
  return {{.name = "expert_latent_down",
           .in = side_in<&Layer::expert_latents, &ExpertLatentMatrices::down>,
           .shape = down,
           .names = {.folder = {"mixer.fc1_latent_proj"}, .gguf = {"ffn_latent_down"}}},
          {.name = "expert_latent_up",
           .in = side_in<&Layer::expert_latents, &ExpertLatentMatrices::up>,
           .shape = up,
           .names = {.folder = {"mixer.fc2_latent_proj"}, .gguf = {"ffn_latent_up"}}}};
}

std::vector<SideTensor> side_tensors() {
  const auto down = [](const LayerSpec& layer) { return std::array{layer.streams.rank, mixed_stream_floats(layer)}; };
  const auto up = [](const LayerSpec& layer) { return std::array{layer.residual_floats(), layer.streams.rank}; };
  const auto inject = [](const LayerSpec& layer) {
    return std::array{layer.streams.count, mixed_stream_floats(layer)};
  };
  std::vector<SideTensor> tensors = {
      {.name = "mixer_streams_down",
       .in = side_in<&Layer::mixer_streams, &StreamMatrices::down>,
       .shape = down,
       .names = {.folder = {"attn_hyper_connection.input_mix_weight_down"}, .gguf = {"hc_attn_down"}}},
      {.name = "mixer_streams_up",
       .in = side_in<&Layer::mixer_streams, &StreamMatrices::up>,
       .shape = up,
       .names = {.folder = {"attn_hyper_connection.input_mix_weight_up"}, .gguf = {"hc_attn_up"}}},
      {.name = "mixer_streams_inject",
       .in = side_in<&Layer::mixer_streams, &StreamMatrices::inject>,
       .shape = inject,
       .names = {.folder = {"attn_hyper_connection.block_inject_weight"}, .gguf = {"hc_attn_inject"}}},
      {.name = "ffn_streams_down",
       .in = side_in<&Layer::ffn_streams, &StreamMatrices::down>,
       .shape = down,
       .names = {.folder = {"mlp_hyper_connection.input_mix_weight_down"}, .gguf = {"hc_ffn_down"}}},
      {.name = "ffn_streams_up",
       .in = side_in<&Layer::ffn_streams, &StreamMatrices::up>,
       .shape = up,
       .names = {.folder = {"mlp_hyper_connection.input_mix_weight_up"}, .gguf = {"hc_ffn_up"}}},
      {.name = "ffn_streams_inject",
       .in = side_in<&Layer::ffn_streams, &StreamMatrices::inject>,
       .shape = inject,
       .names = {.folder = {"mlp_hyper_connection.block_inject_weight"}, .gguf = {"hc_ffn_inject"}}},
      {.name = "ngram_key",
       .in = side_in<&Layer::ngrams, &NgramMatrices::key>,
       .shape =
           [](const LayerSpec& layer) {
             return std::array{layer.residual_floats(), layer.ngrams.features()};
           },
       .names = {.folder = {"ple.key_proj"}, .gguf = {"ple_key"}}},
      {.name = "ngram_value",
       .in = side_in<&Layer::ngrams, &NgramMatrices::value>,
       .shape =
           [](const LayerSpec& layer) {
             return std::array{layer.width, layer.ngrams.features()};
           },
       .names = {.folder = {"ple.value_proj"}, .gguf = {"ple_value"}}}};
  std::ranges::copy(latent_tensors(), std::back_inserter(tensors));
  std::ranges::copy(expert_latent_tensors(), std::back_inserter(tensors));
  return tensors;
}

MtpTensors mtp_tensors() {
  return {
      .apart = "mtp.",
      .projection = {.folder = {"fc", "layers.0.eh_proj", "eh_proj"}, .gguf = {"nextn.eh_proj"}},
      .norms = {{.name = "embedding_norm",
                 .values = &MtpBlock::embedding_norm,
                 .names = {.folder = {"pre_fc_norm_embedding", "layers.0.enorm", "enorm"}, .gguf = {"nextn.enorm"}}},
                {.name = "hidden_norm",
                 .values = &MtpBlock::hidden_norm,
                 .names = {.folder = {"pre_fc_norm_hidden", "layers.0.hnorm", "hnorm"}, .gguf = {"nextn.hnorm"}}},
                {.name = "final_norm",
                 .values = &MtpBlock::final_norm,
                 .names = {.folder = {"norm", "layers.1.final_layernorm", "shared_head.norm"},
                           .gguf = {"nextn.shared_head_norm"}}}}};
}

NgramTensors ngram_tensors() {
  const auto heads = [](const NgramSpec& spec) { return spec.heads(); };
  return {.in_folder = "ple.ple_embedding.ngram_embedding",
          .in_gguf = "per_layer_token_embd",
          .integers = {{.name = "ngram_multipliers",
                        .values = &NgramTable::multipliers,
                        .size = [](const NgramSpec& spec) { return spec.length; },
                        .names = {"ple.ple_embedding.layer_multipliers", "ple.layer_multipliers"}},
                       {.name = "ngram_head_rows",
                        .values = &NgramTable::head_rows,
                        .size = heads,
                        .names = {"ple.ple_embedding.ngram_heads_vocab_sizes", "ple.head_vocab_sizes"}},
                       {.name = "ngram_head_offsets",
                        .values = &NgramTable::head_offsets,
                        .size = heads,
                        .names = {"ple.ple_embedding.ngram_heads_offsets", "ple.head_offsets"}}}};
}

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
