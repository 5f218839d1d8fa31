#include "runtime/loading/gguf_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/base/json.h"
#include "runtime/base/plain_text.h"
#include "runtime/loading/gguf_layers.h"
#include "runtime/model/config.h"

namespace hotrow {
namespace {

// Keys and the settings that they give, to an architecture that reads those. Writers put 0 for "none".
constexpr std::pair<const char*, const char*> optional_keys[] = {
    {"attention.sliding_window", "sliding_window"},
    {"attention.clamp_kqv", "clip_qkv"},
    {"attention.scale", "attention_multiplier"},
    {"query_pre_attn_scalar", "query_pre_attn_scalar"},
    {"rope.freq_base", "rope_theta"},
    {"rope.freq_base_swa", "rope_local_base_freq"},
    {"expert_count", "num_local_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
    {"expert_weights_scale", "routed_scaling_factor"},
    {"moe_latent_size", "moe_latent_size"},
    {"embedding_length_out", "backbone_hidden_size"},
    {"expert_group_count", "n_group"},
    {"expert_group_used_count", "topk_group"},
    {"embedding_scale", "embedding_multiplier"},
    {"residual_scale", "residual_multiplier"},
    {"logit_scale", "logits_scaling"},
    {"final_logit_softcapping", "final_logit_softcapping"},
};

// Likewise, but 0 is a value, and that of an absent key.
constexpr std::pair<const char*, const char*> keys_from_zero[] = {
    {"expert_shared_count", "n_shared_experts"},
    {"leading_dense_block_count", "first_k_dense_replace"},
    {"nextn_predict_layers", "num_mtp_layers"},
    {"attention.shared_kv_layers", "num_kv_shared_layers"},
    {"embedding_length_per_layer_input", "hidden_size_per_layer_input"},
    {"expert_count", "enable_moe_block"},
    {"attention.q_lora_rank", "q_lora_rank"},
    {"attention.kv_lora_rank", "kv_lora_rank"},
    {"attention.key_length_nope", "qk_nope_head_dim"},
    {"attention.value_length_mla", "v_head_dim"},
    {"expert_shared_feed_forward_length", "shared_intermediate_size"},
};

constexpr auto temperature_key = "attention.temperature_scale";

void require_known_architecture(const GgufKeys& keys) {
  std::vector<std::string_view> known;
  for (const Architecture& architecture : architectures()) {
    for (const std::string_view name : architecture.gguf_names) {
      if (std::ranges::count(known, name) == 0) known.push_back(name);
    }
  }
  if (keys.header().is_powerinfer()) known = {"llama", "bamboo", "falcon", "opt"};
  if (std::ranges::count(known, keys.architecture()) > 0) return;
  keys.header().refuse(fmt::format("the architecture \"{}\" is not supported", printable(keys.architecture())),
                       fmt::format("use a model of one of these: {}", fmt::join(known, ", ")));
}

// GGUF files several model types under one name. This is the first of those that best explain the file's keys.
const Architecture& find_architecture(const GgufKeys& keys) {
  require_known_architecture(keys);
  const bool has_experts = keys.number("expert_count") > 0 && !keys.header().is_powerinfer();
  const bool has_window = keys.number("attention.sliding_window") > 0;
  const auto fit = [&](const Architecture& architecture) {
    return std::array{
        std::ranges::count(architecture.gguf_names, keys.architecture()) > 0,
        architecture.has_experts == has_experts,
        architecture.attention_temperature == (keys.number(temperature_key) > 0),
        has_window && architecture.reads("sliding_window"),
        has_window && keys.has(window_pattern_key) && architecture.reads("layer_types"),
        (architecture.router.score == RouterRule::sigmoid) == (keys.number("expert_gating_func") == sigmoid_gating)};
  };
  return *std::ranges::max_element(architectures(), {}, fit);
}

// What llama.cpp reads for every architecture, and hotrow cannot obey.
void refuse_unsupported_keys(const GgufKeys& keys, const Architecture& architecture, size_t width, size_t head_size) {
  keys.require("attention.causal", 1);
  if (keys.number("embedding_length_out") > 0 && !architecture.is_assistant)
    keys.require("embedding_length_out", static_cast<double>(width));
  if (keys.number("expert_group_count") > 0 && !architecture.reads("n_group")) keys.require("expert_group_count", 1);
  if (keys.number("expert_gating_func") > 0 && architecture.router.score == RouterRule::sigmoid) {
    keys.require("expert_gating_func", sigmoid_gating);
  }
  if (!architecture.attention_temperature) keys.require(temperature_key, 0);
  if (keys.number("attention.value_length") > 0) keys.require("attention.value_length", static_cast<double>(head_size));
  const bool differ = architecture.reads("per_layer_config");
  const size_t windowed_size = differ ? keys.count(windowed_head_key, max_attention_head_size) : head_size;
  for (const char* key : {windowed_head_key, "attention.value_length_swa"}) {
    if (keys.number(key) > 0) keys.require(key, static_cast<double>(windowed_size));
  }
  const size_t rotated = differ ? windowed_size : keys.count("rope.dimension_count", head_size, head_size);
  keys.require("rope.dimension_count_swa", static_cast<double>(rotated));
}

// Blocks for multi-token prediction come last, and are counted too.
size_t layers_of(const GgufKeys& keys, const Architecture& architecture) {
  const size_t blocks = keys.count("block_count", 1024);
  const bool has_mtp = architecture.reads("num_mtp_layers") && keys.number("nextn_predict_layers") > 0;
  return blocks - (has_mtp ? keys.count("nextn_predict_layers", blocks - 1) : 0);
}

// Ollama does not record the size of an expert, so the tensors give it where they can.
size_t neurons_of(const GgufKeys& keys, const Architecture& architecture, const TensorStore& store) {
  if (architecture.has_experts) {
    if (keys.number("expert_feed_forward_length") > 0) return keys.count("expert_feed_forward_length", max_width);
    if (store.has("blk.0.ffn_down_exps")) return store.shape_of("blk.0.ffn_down_exps").back();
  }
  return keys.count("feed_forward_length", max_width);
}

void add_yarn_gain(const GgufKeys& keys, Json& rope) {
  if (const double all = keys.number("rope.scaling.yarn_log_multiplier"); all > 0) {
    rope.update({{"mscale", keys.has("rope.scaling.mscale") ? keys.number("rope.scaling.mscale") : 1},
                 {"mscale_all_dim", all}});
  }
  // The converter writes attention_factor here. It also writes attn_factor, which transformers does not read: that one
  // is known by its value, which cancels the usual gain.
  const double gain = keys.number("rope.scaling.yarn_attn_factor");
  const double usual = 1 + 0.1 * std::log(std::max(rope.value("factor", 1.0), 1.0));
  if (gain > 0 && std::fabs(gain * usual - 1) > 1e-4) rope["attention_factor"] = gain;
}

Json rope_parameters(const GgufKeys& keys, const Architecture& architecture, TensorStore& store, size_t head_size) {
  const Json usual = Json::parse(architecture.defaults).value("rope_parameters", Json::object());
  const size_t size = keys.count("rope.dimension_count", head_size, head_size);
  Json rope = {
      {"partial_rotary_factor", std::min(1.0, (static_cast<double>(size) + 0.5) / static_cast<double>(head_size))},
      {"truncate", usual.value("truncate", true)}};
  const auto copy = [&](const char* from, const char* to) {
    if (keys.number(from) > 0) rope[to] = keys.number(from);
  };
  copy(temperature_key, "llama_4_scaling_beta");
  copy("rope.scale_linear", "factor");
  copy("rope.scaling.factor", "factor");
  copy("rope.scaling.original_context_length", "original_max_position_embeddings");
  copy("rope.scaling.yarn_beta_fast", "beta_fast");
  copy("rope.scaling.yarn_beta_slow", "beta_slow");
  std::string type = printable(keys.header().text(keys.full("rope.scaling.type")).value_or(""));
  if (type.empty()) type = usual.value("rope_type", "linear");
  if (type != "none" && rope.contains("factor")) rope["rope_type"] = type;
  if (type == "yarn") add_yarn_gain(keys, rope);
  if (store.has("rope_freqs")) rope["gguf_divisors"] = store.take_floats("rope_freqs", {size / 2});
  if (!store.has("rope_factors_long")) return rope;
  rope.update({{"rope_type", "longrope"},
               {"long_factor", store.take_floats("rope_factors_long", {size / 2})},
               {"short_factor", store.take_floats("rope_factors_short", {size / 2})}});
  copy("rope.scaling.attn_factor", "attention_factor");
  return rope;
}

void add_optional_settings(const GgufKeys& keys, const Architecture& architecture, Json& config) {
  for (const auto& [key, setting] : optional_keys) {
    if (architecture.reads(setting) && keys.number(key) > 0) config[setting] = keys.number(key);
  }
  for (const auto& [key, setting] : keys_from_zero) {
    if (architecture.reads(setting)) config[setting] = keys.number(key);
  }
  if (config.value("first_k_dense_replace", 0.0) > 0)
    config["intermediate_size"] = keys.count("feed_forward_length", max_width);
  const char* epsilon = architecture.layer_norm ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon";
  if (keys.number(epsilon) > 0) config["rms_norm_eps"] = keys.number(epsilon);
  if ((architecture.reads("norm_topk_prob") || architecture.latent_attention) && keys.has("expert_weights_norm")) {
    config["norm_topk_prob"] = keys.number("expert_weights_norm") != 0;
  }
  if (architecture.latent_attention) {
    config["topk_method"] = "group_limited_greedy";
    config["gguf_latent_epsilon"] = config.value("rms_norm_eps", Json());
  }
  // LongRoPE has taken this key as its own gain.
  if (const double gain = keys.number("rope.scaling.attn_factor"); gain > 0) {
    if (!config.at("rope_parameters").contains("long_factor")) config["gguf_rope_gain"] = gain;
  }
}

}  // namespace

std::string gguf_config_json(const GgufHeader& header, TensorStore& store, std::string_view activation) {
  const GgufKeys keys(header);
  const Architecture& architecture = find_architecture(keys);
  const size_t layers = layers_of(keys, architecture), width = keys.count("embedding_length", max_width);
  const size_t heads = keys.count("attention.head_count", std::min<size_t>(width, 1024));
  const size_t head_size = keys.number("attention.key_length") > 0
                               ? keys.count("attention.key_length", max_attention_head_size)
                               : width / heads;
  refuse_unsupported_keys(keys, architecture, width, head_size);
  const size_t neurons = neurons_of(keys, architecture, store);
  const TensorStore::Shape& embedding = store.shape_of("token_embd");
  const size_t positions = keys.count("context_length", 1 << 24);  // OPT's counts every row of its table
  Json config = {{"model_type", architecture.name},
                 {"num_hidden_layers", layers},
                 {"hidden_size", width},
                 {"intermediate_size", neurons},
                 {"moe_intermediate_size", neurons},
                 {"vocab_size", embedding.empty() ? 0 : embedding.front()},
                 {"max_position_embeddings", positions - std::min(positions, architecture.position_offset)},
                 {"original_max_position_embeddings", nullptr},
                 {"num_attention_heads", heads},
                 {"num_key_value_heads", keys.count("attention.head_count_kv", heads, heads)},
                 {"head_dim", head_size},
                 {"multi_query", false},
                 {"query_pre_attn_scalar", head_size},
                 {"attention_multiplier", 1 / std::sqrt(head_size)},
                 {"sliding_window", nullptr},
                 {"tie_word_embeddings", true},  // unless there is a head
                 {"rope_parameters", rope_parameters(keys, architecture, store, head_size)},
                 {"gguf_permuted", architecture.gguf_permutes}};
  add_optional_settings(keys, architecture, config);
  add_layer_settings(keys, architecture, store, layers, config);
  if (architecture.reads("use_qk_norm"))
    config["use_qk_norm"] = store.has("blk.0.attn_q_norm") || store.has(fmt::format("blk.{}.attn_q_norm", layers));
  if (header.is_powerinfer()) config["hidden_act"] = "relu";
  if (!activation.empty()) config["hidden_act"] = activation;
  return config.dump();
}

}  // namespace hotrow
