#include "runtime/model/tensor_lists.h"

namespace hotrow {
namespace {

size_t mixed_stream_floats(const LayerSpec& layer) { return layer.has_streams() ? layer.residual_floats() : 0; }

using Shape = std::array<size_t, 2>;

Shape head_streams_down_shape(const ModelConfig& config) { return {config.streams.rank, config.residual_floats()}; }

Shape head_streams_up_shape(const ModelConfig& config) {
  return config.streams.rank > 0 ? Shape{config.residual_floats(), config.streams.rank} : Shape();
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
                 return std::array{layer.latent_attention().queries(), layer.latent_attention().query_rank};
               },
           .names = {.folder = {"self_attn.q_b_proj"}, .gguf = {"attn_q_b"}}},
          {.name = "key_up",
           .in = side_in<&Layer::latent, &LatentMatrices::key_up>,
           .shape =
               [](const LayerSpec& layer) {
                 return std::array{layer.attention().heads * layer.attention().latent_size,
                                   layer.latent_attention().key_size};
               },
           .names = {.gguf = {"attn_k_b"}},
           .by_head = true},
          {.name = "value_up",
           .in = side_in<&Layer::latent, &LatentMatrices::value_up>,
           .shape =
               [](const LayerSpec& layer) {
                 return std::array{layer.latent_attention().values(), layer.attention().latent_size};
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

}  // namespace

std::vector<OuterTensor> outer_tensors() {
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
      {.name = "assistant_in",
       .matrix = &Model::assistant_in,
       .shape =
           [](const ModelConfig& config) {
             return config.is_assistant() ? Shape{config.width, 2 * config.assisted_width} : Shape();
           },
       .names = {.folder = {"pre_projection"}, .gguf = {"nextn.pre_projection"}},
       .at_root = true},
      {.name = "assistant_out",
       .matrix = &Model::assistant_out,
       .shape =
           [](const ModelConfig& config) {
             return Shape{config.assisted_width, config.width};
           },
       .names = {.folder = {"post_projection"}, .gguf = {"nextn.post_projection"}},
       .at_root = true},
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
       .shape = head_streams_down_shape,
       .names = {.folder = {"hyper_connection_mixer.input_mix_weight_down"}, .gguf = {"output_hc_down"}}},
      {.name = "head_streams_up",
       .matrix = &Model::head_streams_up,
       .shape = head_streams_up_shape,
       .names = {.folder = {"hyper_connection_mixer.input_mix_weight_up"}, .gguf = {"output_hc_up"}}},
  };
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
      .projection_halves = {"fc_embedding", "fc_hidden"},
      .norms = {{.name = "embedding_norm",
                 .values = &MtpBlock::embedding_norm,
                 .names = {.folder = {"pre_fc_norm_embedding", "layers.0.enorm", "enorm"}, .gguf = {"nextn.enorm"}},
                 .for_each_stream = false},
                {.name = "hidden_norm",
                 .values = &MtpBlock::hidden_norm,
                 .names = {.folder = {"pre_fc_norm_hidden", "layers.0.hnorm", "hnorm"}, .gguf = {"nextn.hnorm"}}},
                {.name = "final_norm",
                 .values = &MtpBlock::final_norm,
                 .names = {.folder = {"norm", "layers.1.final_layernorm", "hyper_connection_mixer.hc_norm",
                                      "shared_head.norm"},
                           .gguf = {"nextn.hc_head_norm", "nextn.shared_head_norm"}}}},
      .side = {{.name = "head_streams_down",
                .matrix = &MtpBlock::head_streams_down,
                .shape = head_streams_down_shape,
                .names = {.folder = {"hyper_connection_mixer.input_mix_weight_down"}, .gguf = {"nextn.hc_head_down"}}},
               {.name = "head_streams_up",
                .matrix = &MtpBlock::head_streams_up,
                .shape = head_streams_up_shape,
                .names = {.folder = {"hyper_connection_mixer.input_mix_weight_up"}, .gguf = {"nextn.hc_head_up"}}}}};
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

}  // namespace hotrow
