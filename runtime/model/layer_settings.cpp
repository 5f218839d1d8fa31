#include "runtime/model/layer_settings.h"

#include <algorithm>
#include <bit>
#include <charconv>

#include "runtime/model/recurrence_settings.h"
#include "runtime/model/stream_settings.h"
#include "runtime/weights/scalar.h"

namespace hotrow {
namespace {

AttentionSpec read_heads(const Settings& settings, size_t width) {
  const size_t heads = settings.count("num_attention_heads", 1024);
  const bool one_kv_head = settings.value("multi_query", false) && !settings.value("new_decoder_architecture", false);
  const AttentionSpec attention{.heads = heads,
                                .kv_heads = one_kv_head ? 1 : settings.count("num_key_value_heads", heads, heads),
                                .head_size = settings.count("head_dim", max_attention_head_size, width / heads)};
  if (heads % attention.kv_heads != 0 || attention.queries() > max_width) {
    settings.refuse(fmt::format("{} heads of size {} on {} KV heads is not a usable shape", heads, attention.head_size,
                                attention.kv_heads));
  }
  return attention;
}

bool has_rope(const Settings& settings, const ModelConfig& config, size_t layer) {
  if (config.ropes.empty()) return false;
  if (!config.architecture->reads("no_rope_layers")) return true;
  if (!settings.has("no_rope_layers")) return (layer + 1) % settings.count("no_rope_layer_interval", 1024) != 0;
  const auto flags = settings.value<std::vector<Json>>("no_rope_layers", {});  // despite its name, 1 means RoPE
  if (flags.size() < config.layers || flags.size() > 1024) {
    settings.refuse(fmt::format("no_rope_layers has {} values for {} layers", flags.size(), config.layers));
  }
  return flags[layer].is_boolean() ? flags[layer].get<bool>() : flags[layer].get<double>() != 0;
}

std::string listed_type(const Settings& settings, const ModelConfig& config, size_t layer,
                        const char* key = "layer_types") {
  const auto types = settings.value<std::vector<std::string>>(key, {});
  if (types.size() != config.layers) {
    settings.refuse(fmt::format("{} has {} values for {} layers", key, types.size(), config.layers));
  }
  return types[layer];
}

bool lists_layer(const Settings& settings, const char* key, size_t layer) {
  const auto layers = settings.value<std::vector<double>>(key, {});
  if (layers.size() > 1024) settings.refuse(fmt::format("{} lists more than 1024 layers", key));
  return std::ranges::count(layers, static_cast<double>(layer)) > 0;
}

bool is_windowed(const Settings& settings, const ModelConfig& config, size_t layer) {
  const Windows windows = config.architecture->windows;
  if (windows == Windows::none || !settings.has("sliding_window") || !settings.value("use_sliding_window", true)) {
    return false;
  }
  if (windows == Windows::all) return true;
  if (layer + 1 == config.layers && settings.value("last_layer_is_global", false)) return false;
  if (settings.has("layer_types")) return listed_type(settings, config, layer) == "sliding_attention";
  if (windows == Windows::all_unless_listed) return true;
  if (windows == Windows::those_without_rope)
    return settings.truthy("use_sliding_window") && !has_rope(settings, config, layer);
  if (windows == Windows::all_but_each_nth) return (layer + 1) % settings.count("sliding_window_pattern", 1024) != 0;
  return static_cast<double>(layer) >= settings.value("max_window_layers", 0.0);
}

// For each layer, the settings that replace the model's: an object, or null.
std::vector<Json> read_overrides(const Settings& settings, const ModelConfig& config) {
  std::vector<Json> overrides(config.layers);
  if (!config.architecture->reads("per_layer_config")) return overrides;
  if (settings.has("per_layer_config")) {
    for (const auto& entry : settings.at("per_layer_config").items()) {
      const std::string& key = entry.key();
      size_t layer = SIZE_MAX;
      if (std::from_chars(key.data(), key.data() + key.size(), layer).ptr != key.data() + key.size() ||
          layer >= config.layers) {
        settings.refuse(fmt::format("per_layer_config has \"{:.40}\", which is not the number of a layer", key));
      }
      overrides[layer] = entry.value();
    }
    return overrides;
  }
  Json global = {{"head_dim", settings.count("global_head_dim", max_attention_head_size)}};
  if (settings.truthy("attention_k_eq_v") && settings.has("num_global_key_value_heads")) {
    global["num_key_value_heads"] = settings.count("num_global_key_value_heads", 1024);
  }
  for (size_t layer = 0; layer < config.layers; ++layer) {
    if (!is_windowed(settings, config, layer)) overrides[layer] = global;
  }
  return overrides;
}

// Those of the layers without a window, then of those with one. A RoPE is made for each.
std::array<size_t, 2> read_head_sizes(const Settings& settings, const ModelConfig& config,
                                      const std::vector<Json>& overrides) {
  std::array<std::optional<size_t>, 2> sizes;
  for (size_t layer = 0; layer < config.layers; ++layer) {
    const size_t size = read_heads(settings.with(&overrides[layer]), config.width).head_size;
    std::optional<size_t>& of_kind = sizes[is_windowed(settings, config, layer) ? 1 : 0];
    if (of_kind.value_or(size) != size) settings.refuse("layers of one type differ in head_dim");
    of_kind = size;
  }
  return {sizes[0].value_or(sizes[1].value_or(0)), sizes[1].value_or(sizes[0].value_or(0))};
}

bool reads_earlier_cache(const Settings& settings, const ModelConfig& config, size_t layer) {
  return config.architecture->reads("num_kv_shared_layers") &&
         layer + settings.count_or_zero("num_kv_shared_layers", config.layers) >= config.layers;
}

// The last of the layers so far that has a cache of its own, and the same window.
size_t find_cache_source(const Settings& settings, const ModelConfig& config, const AttentionSpec& attention) {
  for (size_t layer = config.specs.size(); layer-- > 0;) {
    const AttentionSpec& source = config.specs[layer].attention();
    if (source.cache_source || source.window != attention.window) continue;
    if (source.kv_heads == attention.kv_heads) return layer;
    break;
  }
  settings.refuse(
      fmt::format("num_kv_shared_layers leaves layer {} no cache of its kind to read", config.specs.size()));
}

float attention_scale(const Settings& settings, const Architecture& architecture, size_t head_size, size_t layer) {
  if (architecture.has_multipliers) return settings.real("attention_multiplier", 1);
  const double size = settings.positive("query_pre_attn_scalar", static_cast<double>(head_size));
  const double divisor = settings.value("scale_attn_by_inverse_layer_idx", false) ? static_cast<double>(layer + 1) : 1;
  return static_cast<float>((settings.value("scale_attn_weights", true) ? 1 / std::sqrt(size) : 1) / divisor);
}

IndexerSpec read_indexer(const Settings& settings, size_t rope_pairs) {
  const IndexerSpec indexer{.heads = settings.count("indexer_n_heads", IndexerSpec::max_heads),
                            .size = settings.count("indexer_head_dim", max_head_size),
                            .block = settings.count("indexer_compress_ratio", IndexerSpec::max_block),
                            .budget = settings.count("indexer_budget", 1 << 16)};
  if (!std::has_single_bit(indexer.block) || indexer.budget % indexer.block != 0 || indexer.size < 2 * rope_pairs) {
    settings.refuse(fmt::format("an indexer with heads of {}, blocks of {} and a budget of {} is not a usable shape",
                                indexer.size, indexer.block, indexer.budget));
  }
  return indexer;
}

AttentionSpec read_attention(const Settings& settings, const ModelConfig& config, size_t layer) {
  const Architecture& architecture = *config.architecture;
  AttentionSpec attention = read_heads(settings, config.width);
  if (is_windowed(settings, config, layer)) attention.window = settings.count("sliding_window", 1 << 24);
  attention.scale = attention_scale(settings, architecture, attention.head_size, layer);
  if (architecture.attention_temperature) attention.temperature = read_temperature(settings, config);
  if (has_rope(settings, config, layer)) {
    const bool local = attention.window > 0 && architecture.local_rope;
    attention.rope_pairs = config.ropes[local ? 1 : 0].frequencies.size();
    attention.first_angle = local ? 2 * config.ropes.front().frequencies.size() : 0;
  }
  if (!architecture.reads("use_qk_norm") || settings.truthy("use_qk_norm")) attention.qk_norm = architecture.qk_norm;
  attention.qkv_limit = architecture.reads("clip_qkv") ? settings.real_or_zero("clip_qkv") : 0;
  attention.has_null_logits = architecture.null_logits;
  attention.has_output_gate = architecture.gated_attention;
  if (architecture.reads("indexer_budget")) attention.indexer = read_indexer(settings, attention.rope_pairs);
  if (config.is_assistant() || reads_earlier_cache(settings, config, layer)) {
    attention.cache_source = config.is_assistant() ? layer : find_cache_source(settings, config, attention);
    return attention;
  }
  attention.has_value_norm = architecture.value_norm;
  attention.values_from_keys =
      architecture.reads("attention_k_eq_v") && settings.truthy("attention_k_eq_v") && attention.window == 0;
  return attention;
}

LatentAttentionSpec read_latent_attention(const Settings& settings, const ModelConfig& config, size_t layer) {
  LatentAttentionSpec latent{.cached = read_attention(settings, config, layer),
                             .query_rank = settings.count_or_zero("q_lora_rank", max_width),
                             .key_size = settings.count("qk_nope_head_dim", max_attention_head_size),
                             .value_size = settings.count("v_head_dim", max_attention_head_size),
                             .norm_epsilon = settings.real("gguf_latent_epsilon", 1e-6)};  // not rms_norm_eps
  latent.cached.kv_heads = 1;
  latent.cached.latent_size = settings.count("kv_lora_rank", max_attention_head_size);
  latent.cached.scale = read_latent_score_gain(settings) / std::sqrt(static_cast<float>(latent.query_size()));
  if (latent.queries() > max_width || latent.values() > max_width) {
    settings.refuse(fmt::format("{} heads with queries of {} and values of {} is not a usable shape",
                                latent.cached.heads, latent.query_size(), latent.value_size));
  }
  return latent;
}

bool is_ffn_type(std::string_view type) { return type == "mlp" || type == "moe"; }

bool attends(const Settings& settings, const ModelConfig& config, size_t layer) {
  const Architecture& architecture = *config.architecture;
  if (architecture.recurrence == Recurrence::none) return true;
  if (settings.has("layer_types")) {
    const std::string type = listed_type(settings, config, layer);
    return type.ends_with("attention") && type != "linear_attention";
  }
  if (architecture.recurrence == Recurrence::short_convolution) {
    return !settings.has("full_attn_idxs") || lists_layer(settings, "full_attn_idxs", layer);
  }
  return architecture.reads("full_attention_interval") &&
         (layer + 1) % settings.count("full_attention_interval", 1024, 4) == 0;
}

MixerSpec read_mixer(const Settings& settings, const ModelConfig& config, size_t layer) {
  if (config.architecture->single_blocks && is_ffn_type(listed_type(settings, config, layer))) return NoMixer();
  if (config.architecture->latent_attention) return read_latent_attention(settings, config, layer);
  if (attends(settings, config, layer)) return read_attention(settings, config, layer);
  return read_recurrence(settings, config);
}

bool is_routed(const Settings& settings, const ModelConfig& config, size_t layer) {
  const Architecture& architecture = *config.architecture;
  if (architecture.single_blocks) return listed_type(settings, config, layer) == "moe";
  if (architecture.reads("mlp_layer_types")) {
    return settings.has("mlp_layer_types") ? listed_type(settings, config, layer, "mlp_layer_types") == "sparse"
                                           : layer > 0;
  }
  if (architecture.optional_experts) return settings.truthy("num_local_experts");
  if (architecture.reads("first_k_dense_replace") && layer < settings.count_or_zero("first_k_dense_replace", 1024)) {
    return false;
  }
  if (architecture.reads("enable_moe_block") && !settings.truthy("enable_moe_block")) return false;
  return architecture.has_experts && (layer + 1) % settings.count("decoder_sparse_step", 1024, 1) == 0 &&
         !lists_layer(settings, "mlp_only_layers", layer);
}

bool has_groups(const Settings& settings, const Architecture& architecture) {
  if (!architecture.reads("topk_method")) return architecture.reads("n_group");
  const auto method = settings.value<std::string>("topk_method", "greedy");
  if (method == "greedy" || method == "group_limited_greedy") return method != "greedy";
  settings.refuse(fmt::format("topk_method \"{:.40}\" is not supported", method),
                  "use a model with greedy or group_limited_greedy");
}

void read_groups(const Settings& settings, RouterRule& rule) {
  rule.groups = static_cast<uint32_t>(settings.count("n_group", rule.experts, 1));
  rule.groups_used = static_cast<uint32_t>(settings.count("topk_group", rule.groups, 1));
  const uint32_t size = rule.experts / rule.groups;
  if (!rule.limits_groups() || (rule.experts % rule.groups == 0 && size >= 2 && rule.groups_used * size >= rule.used))
    return;
  settings.refuse(fmt::format("{} of {} experts cannot be chosen from {} of {} equal groups", rule.used, rule.experts,
                              rule.groups_used, rule.groups));
}

RouterRule read_router(const Settings& settings, const Architecture& architecture) {
  RouterRule rule = architecture.router;
  rule.experts = static_cast<uint32_t>(settings.count("num_local_experts", max_experts));
  rule.used = static_cast<uint32_t>(settings.count("num_experts_per_tok", std::min(rule.experts, max_experts_used)));
  rule.renormalizes = settings.value("norm_topk_prob", true);
  if (architecture.reads("routed_scaling_factor")) rule.scale = settings.real("routed_scaling_factor", 1);
  if (architecture.reads("use_expert_bias")) rule.has_selection_bias = settings.value("use_expert_bias", true);
  if (has_groups(settings, architecture)) read_groups(settings, rule);
  return rule;
}

// LFM2 gives the width that an FFN without a gate would have.
size_t read_adjusted_neurons(const Settings& settings) {
  const size_t neurons = 2 * settings.count("intermediate_size", max_width, 12288) / 3;
  const bool rounds = settings.has("block_ffn_dim_multiplier");
  const double scaled = std::floor(static_cast<double>(neurons) * settings.positive("block_ffn_dim_multiplier", 1));
  const size_t multiple = rounds ? settings.count("block_multiple_of", max_width, 256) : 1;
  if (scaled < 1 || scaled + static_cast<double>(multiple) > max_width) {
    settings.refuse(fmt::format("block_auto_adjust_ff_dim gives an FFN of {} neurons, which is not usable", scaled));
  }
  return round_up(static_cast<size_t>(scaled), multiple);
}

FfnSpec read_dense_ffn(const Settings& settings, const ModelConfig& config, size_t layer) {
  const bool gated = config.architecture->gated;
  if (config.architecture->optional_experts) return {.neurons = settings.count("shared_intermediate_size", max_width)};
  if (config.architecture->reads("block_auto_adjust_ff_dim") && settings.truthy("block_auto_adjust_ff_dim")) {
    return {.neurons = read_adjusted_neurons(settings)};
  }
  const size_t factor = reads_earlier_cache(settings, config, layer) && settings.truthy("use_double_wide_mlp") ? 2 : 1;
  return {.neurons = factor * settings.count("intermediate_size", max_width / factor, gated ? 0 : 4 * config.width),
          .gated = gated};
}

size_t read_expert_latent_size(const Settings& settings, const ModelConfig& config) {
  if (!config.architecture->reads("moe_latent_size") || !settings.truthy("moe_latent_size")) return 0;
  if (settings.truthy("mlp_bias")) {
    settings.refuse("mlp_bias is not supported beside moe_latent_size", "use a model without one of those settings");
  }
  return settings.count("moe_latent_size", config.width);
}

std::vector<FfnSpec> read_ffns(const Settings& settings, const ModelConfig& config, size_t layer) {
  const Architecture& architecture = *config.architecture;
  if (architecture.single_blocks && !is_ffn_type(listed_type(settings, config, layer))) return {};
  if (!is_routed(settings, config, layer)) return {read_dense_ffn(settings, config, layer)};
  const bool gated = architecture.gated;
  const size_t neurons =
      settings.count(settings.has("moe_intermediate_size") ? "moe_intermediate_size" : "intermediate_size", max_width);
  std::vector<FfnSpec> ffns = {{.neurons = neurons,
                                .gated = gated,
                                .router = read_router(settings, architecture),
                                .latent_size = read_expert_latent_size(settings, config),
                                .has_expert_scales = architecture.experts_beside_ffn}};
  if (architecture.experts_beside_ffn) ffns.push_back(read_dense_ffn(settings, config, layer));
  // Shared experts are stored as one.
  if (architecture.reads("n_shared_experts") && settings.truthy("n_shared_experts")) {
    ffns.push_back({.neurons = neurons * settings.count("n_shared_experts", max_width / neurons), .gated = gated});
  }
  if (architecture.reads("shared_intermediate_size") && settings.truthy("shared_intermediate_size")) {
    ffns.push_back({.neurons = settings.count("shared_intermediate_size", max_width), .gated = gated});
  }
  if (architecture.reads("shared_expert_intermediate_size")) {
    ffns.push_back({.neurons = settings.count("shared_expert_intermediate_size", max_width), .has_output_gate = true});
  }
  return ffns;
}

LayerSpec read_layer(const Settings& settings, const ModelConfig& config, size_t index) {
  const bool is_parallel = settings.value("parallel_attn", false) || settings.value("new_decoder_architecture", false);
  LayerSpec layer{.index = index,
                  .width = config.width,
                  .streams = config.streams,
                  .ngrams = read_ngrams(settings, config, index),
                  .mixer = read_mixer(settings, config, index),
                  .ffns = read_ffns(settings, config, index),
                  .parallel_branches = is_parallel && !config.architecture->single_blocks,
                  .has_norm_biases = config.architecture->layer_norm,
                  .has_output_norms = config.architecture->branch_norms,
                  .has_output_scale = config.architecture->layer_scales};
  if (layer.has_ngrams() && !layer.is_recurrent()) {
    settings.refuse(fmt::format("ple_layer_ids has {}, which is not a linear_attention layer", index + 1));
  }
  layer.has_expert_norms = layer.has_router() && config.architecture->experts_beside_ffn;
  if (config.per_layer.size > 0) {
    layer.ffns.push_back({.neurons = config.per_layer.size, .gated = false, .takes_embedding = true});
  }
  layer.complete();
  return layer;
}

// Falcon rounds them to bfloat16, and scales them with the scores.
std::vector<float> alibi_slopes(size_t heads, float scale) {
  const size_t whole = std::bit_floor(heads);
  std::vector<float> slopes(heads);
  for (size_t head = 0; head < heads; ++head) {
    const float steps = head < whole ? static_cast<float>(head + 1) : static_cast<float>(head - whole) + 0.5F;
    slopes[head] = to_float(to_bfloat(std::exp2(-8 * steps / static_cast<float>(whole)))) * scale;
  }
  return slopes;
}

}  // namespace

void read_layers(const Settings& settings, ModelConfig& config) {
  config.positions = settings.value("alibi", false) ? Positions::alibi : config.architecture->positions;
  if (config.architecture->reads("position_embedding_type") &&
      settings.value("position_embedding_type", Json()) != "rope") {
    config.positions = Positions::none;
  }
  const std::vector<Json> overrides = read_overrides(settings, config);
  if (config.positions == Positions::rope) {
    const std::array<size_t, 2> head_sizes = read_head_sizes(settings, config, overrides);
    config.ropes = read_ropes(settings, config, head_sizes[0], head_sizes[1]);
  }
  config.rope_adjacent = settings.value("gguf_permuted", false) ||
                         (config.architecture->latent_attention && settings.value("rope_interleave", true));
  for (size_t layer = 0; layer < config.layers; ++layer) {
    config.specs.push_back(read_layer(settings.with(&overrides[layer]), config, layer));
  }
  if (config.positions != Positions::alibi) return;
  const AttentionSpec attention = read_attention(settings, config, 0);
  config.alibi_slopes = alibi_slopes(attention.heads, attention.scale);
}

}  // namespace hotrow
