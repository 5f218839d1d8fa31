#include "runtime/model/architecture.h"

#include <algorithm>

namespace hotrow {
namespace {

using KeyList = std::vector<ConfigKey>;

KeyList join_keys(std::initializer_list<KeyList> lists) {
  KeyList keys;
  for (const KeyList& list : lists) keys.insert(keys.end(), list.begin(), list.end());
  return keys;
}

std::vector<Architecture> make_architectures() {
  const KeyList common = {"vocab_size",          "hidden_size",         "num_hidden_layers",      "num_attention_heads",
                          "tie_word_embeddings", "quantization_config", "max_position_embeddings"};
  const KeyList rope = {"rope_parameters", "rope_scaling", "rope_theta"};
  const KeyList llama_sizes = {"intermediate_size", "num_key_value_heads", "head_dim", "rms_norm_eps"};
  const KeyList llama = join_keys({common, rope, llama_sizes, {"hidden_act", "original_max_position_embeddings"}});
  const KeyList experts = {"num_local_experts", "num_experts_per_tok"};
  const KeyList num_experts = {ConfigKey("num_experts", "num_local_experts")};
  const KeyList qwen_window = {"use_sliding_window", "sliding_window", "max_window_layers", "layer_types"};
  const KeyList multipliers = {"embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"};
  return {
      {.name = "llama",
       .gguf_names = {"llama"},
       .keys = join_keys({llama, {"attention_bias", "mlp_bias"}}),
       .gguf_permutes = true},
      {.name = "mistral",
       .gguf_names = {"llama", "mistral3"},
       .keys = join_keys({llama, {"sliding_window"}}),
       .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096})",
       .gguf_permutes = true,
       .windows = Windows::all},
      {.name = "ministral",
       .implied_by = {"mistral", "layer_types"},
       .gguf_names = {"llama", "mistral3"},
       .keys = join_keys({llama, {"sliding_window", "layer_types"}}),
       .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096})",
       .gguf_permutes = true,
       .windows = Windows::all_unless_listed},
      {.name = "smollm3",
       .gguf_names = {"smollm3"},
       .keys = join_keys({llama, {"no_rope_layers", "no_rope_layer_interval", "attention_bias", "mlp_bias"}}),
       .supported_only = R"({"use_sliding_window": false})",
       .defaults = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768, "tie_word_embeddings": true,
                       "rope_theta": 2e6, "no_rope_layer_interval": 4})",
       .gguf_permutes = true},
      {.name = "bamboo",
       .gguf_names = {"bamboo"},
       .keys = join_keys({llama, {"sliding_window"}}),
       .defaults = R"({"hidden_act": "relu"})",
       .gguf_permutes = true,
       .windows = Windows::all,
       .relu_on_up = true},
      {.name = "mixtral",
       .gguf_names = {"llama", "mistral3"},
       .keys = join_keys({llama, experts, num_experts, {"sliding_window"}}),
       .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
                       "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2})",
       .gguf_permutes = true,
       .windows = Windows::all,
       .has_experts = true},
      {.name = "qwen2",
       .gguf_names = {"qwen2"},
       .keys = join_keys({llama, qwen_window}),
       .defaults = R"({"num_key_value_heads": 32, "max_position_embeddings": 32768, "use_sliding_window": false,
                       "sliding_window": 4096, "max_window_layers": 28, "qkv_bias": true})",
       .bias_settings = {{"qkv_bias", "attention_bias", "mlp_bias", "mlp_bias"}},
       .windows = Windows::from_max_window_layers},
      {.name = "qwen3",
       .gguf_names = {"qwen3"},
       .keys = join_keys({llama, qwen_window, {"attention_bias"}}),
       .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768,
                       "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28})",
       .qk_norm = QkNorm::each_head,
       .windows = Windows::from_max_window_layers},
      {.name = "qwen3_moe",
       .gguf_names = {"qwen3moe"},
       .keys = join_keys({llama,
                          num_experts,
                          experts,
                          {"moe_intermediate_size", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers",
                           "use_sliding_window", "sliding_window", "attention_bias"}}),
       .defaults = R"({"intermediate_size": 6144,
                       "num_key_value_heads": 4, "max_position_embeddings": 32768, "use_sliding_window": false,
                       "sliding_window": 4096, "moe_intermediate_size": 768, "num_local_experts": 128,
                       "num_experts_per_tok": 8, "norm_topk_prob": false})",
       .qk_norm = QkNorm::each_head,
       .windows = Windows::all,
       .has_experts = true},
      {.name = "olmoe",
       .gguf_names = {"olmoe"},
       .keys = join_keys({llama, num_experts, experts, {"norm_topk_prob", "clip_qkv", "attention_bias"}}),
       .defaults = R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "num_local_experts": 64,
                       "num_experts_per_tok": 8, "norm_topk_prob": false})",
       .qk_norm = QkNorm::all_heads,
       .has_experts = true},
      {.name = "granite",
       .gguf_names = {"granite"},
       .keys = join_keys({llama, multipliers, {"attention_bias", "mlp_bias"}}),
       .gguf_permutes = true,
       .has_multipliers = true},
      {.name = "granitemoe",
       .gguf_names = {"granitemoe", "granite"},
       .keys = join_keys({llama, multipliers, experts, {"attention_bias"}}),
       .defaults = R"({"num_local_experts": 8, "num_experts_per_tok": 2})",
       .gguf_permutes = true,
       .has_multipliers = true,
       .has_experts = true},
      {.name = "gemma3_text",
       .gguf_names = {"gemma3"},
       .keys = join_keys({common,
                          rope,
                          llama_sizes,
                          {ConfigKey("hidden_activation", "hidden_act"), "query_pre_attn_scalar", "sliding_window",
                           "sliding_window_pattern", "layer_types", "rope_local_base_freq", "final_logit_softcapping",
                           "attention_bias"}}),
       .supported_only = R"({"use_bidirectional_attention": false})",
       // The multimodal models' text_config leaves out even the sizes.
       .defaults = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                       "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                       "hidden_act": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
                       "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                       "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4})",
       .norms_add_one = true,
       .branch_norms = true,
       .qk_norm = QkNorm::each_head,
       .scales_embedding = true,
       .windows = Windows::all_but_each_nth,
       .local_rope = true},
      {.name = "phi3",
       .gguf_names = {"phi3"},
       .keys = join_keys({llama, {"sliding_window", "partial_rotary_factor"}}),
       .defaults = R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
                       "rms_norm_eps": 1e-5})",
       .windows = Windows::all},
      {.name = "gpt_oss",
       .gguf_names = {"gpt-oss", "gptoss"},
       .keys = join_keys({llama,
                          experts,
                          num_experts,
                          {"sliding_window", "layer_types", "swiglu_alpha", "swiglu_limit", "attention_bias"}}),
       .defaults = R"({"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072,
                       "rms_norm_eps": 1e-5, "sliding_window": 128, "sliding_window_pattern": 2,
                       "num_local_experts": 128, "num_experts_per_tok": 4, "attention_bias": true, "mlp_bias": true,
                       "rope_theta": 150000,
                       "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                                           "original_max_position_embeddings": 4096}})",
       .windows = Windows::all_but_each_nth,
       .has_experts = true,
       .gpt_oss = true},
      {.name = "falcon",
       .gguf_names = {"falcon"},
       .keys = join_keys({common,
                          rope,
                          {ConfigKey("n_embed", "hidden_size"), ConfigKey("ffn_hidden_size", "intermediate_size"),
                           ConfigKey("num_kv_heads", "num_key_value_heads"), ConfigKey("activation", "hidden_act"),
                           ConfigKey("layer_norm_epsilon", "rms_norm_eps"), "original_max_position_embeddings",
                           "multi_query", "new_decoder_architecture", "parallel_attn", "alibi", "bias"}}),
       .defaults = R"({"hidden_act": "gelu", "rms_norm_eps": 1e-5, "tie_word_embeddings": true, "multi_query": true,
                       "parallel_attn": true})",
       .bias_settings = {{"bias", "bias", "bias", "bias"}},
       .layer_norm = true,
       .gated = false},
      {.name = "opt",
       .gguf_names = {"opt"},
       .keys = join_keys({common,
                          {ConfigKey("ffn_dim", "intermediate_size"), ConfigKey("activation_function", "hidden_act"),
                           "word_embed_proj_dim", "do_layer_norm_before", "_remove_final_layer_norm", "enable_bias"}}),
       .supported_only = R"({"layer_norm_elementwise_affine": true})",
       .defaults = R"({"hidden_act": "relu", "rms_norm_eps": 1e-5, "tie_word_embeddings": true, "enable_bias": true})",
       .bias_settings = {{"enable_bias", "enable_bias", "enable_bias", "enable_bias"}},
       .layer_norm = true,
       .positions = Positions::learned,
       .position_offset = 2,
       .gated = false},
      {.name = "gpt2",
       .gguf_names = {"gpt2"},
       .keys = join_keys(
           {{ConfigKey("n_embd", "hidden_size"), ConfigKey("n_layer", "num_hidden_layers"),
             ConfigKey("n_head", "num_attention_heads"), ConfigKey("n_positions", "max_position_embeddings"),
             ConfigKey("n_inner", "intermediate_size"), ConfigKey("activation_function", "hidden_act"),
             ConfigKey("layer_norm_epsilon", "rms_norm_eps"), "scale_attn_weights", "scale_attn_by_inverse_layer_idx"},
            common}),
       .supported_only = R"({"add_cross_attention": false})",
       .defaults = R"({"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
                       "max_position_embeddings": 1024, "attention_bias": true, "mlp_bias": true})",
       .layer_norm = true,
       .positions = Positions::learned,
       .gated = false},
  };
}

constexpr Multimodal multimodal_table[] = {
    {.name = "gemma3",
     .text_type = "gemma3_text",
     .overrides = R"({"model_type": "gemma3_text", "final_logit_softcapping": null})"},
    {.name = "mistral3", .text_type = "mistral"},
};

}  // namespace

bool Architecture::reads(std::string_view setting) const {
  return std::ranges::find(keys, setting, &ConfigKey::setting) != keys.end();
}

std::span<const Architecture> architectures() {
  static const std::vector<Architecture> table = make_architectures();
  return table;
}

std::span<const Multimodal> multimodal_types() { return multimodal_table; }

}  // namespace hotrow
