#include "runtime/model/layer_settings.h"

#include <algorithm>
#include <bit>

#include "runtime/weights/scalar.h"

namespace hotrow {
namespace {

AttentionSpec read_heads(const Settings& settings, size_t width) {
  const size_t heads = settings.count("num_attention_heads", 1024);
  const bool one_kv_head = settings.value("multi_query", false) && !settings.value("new_decoder_architecture", false);
  const AttentionSpec attention{.heads = heads,
                                .kv_heads = one_kv_head ? 1 : settings.count("num_key_value_heads", heads, heads),
                                .head_size = settings.count("head_dim", max_head_size, width / heads)};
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
  const auto flags = settings.value<std::vector<int>>("no_rope_layers", {});  // despite its name, 1 means RoPE
  if (flags.size() < config.layers || flags.size() > 1024) {
    settings.refuse(fmt::format("no_rope_layers has {} values for {} layers", flags.size(), config.layers));
  }
  return flags[layer] != 0;
}

std::string listed_type(const Settings& settings, const ModelConfig& config, size_t layer) {
  const auto types = settings.value<std::vector<std::string>>("layer_types", {});
  if (types.size() != config.layers) {
    settings.refuse(fmt::format("layer_types has {} values for {} layers", types.size(), config.layers));
  }
  return types[layer];
}

bool is_windowed(const Settings& settings, const ModelConfig& config, size_t layer) {
  const Windows windows = config.architecture->windows;
  if (windows == Windows::none || !settings.has("sliding_window") || !settings.value("use_sliding_window", true)) {
    return false;
  }
  if (windows == Windows::all) return true;
  if (settings.has("layer_types")) return listed_type(settings, config, layer) == "sliding_attention";
  if (windows == Windows::all_unless_listed) return true;
  if (windows == Windows::those_without_rope)
    return settings.truthy("use_sliding_window") && !has_rope(settings, config, layer);
  if (windows == Windows::all_but_each_nth) return (layer + 1) % settings.count("sliding_window_pattern", 1024) != 0;
  return static_cast<double>(layer) >= settings.value("max_window_layers", 0.0);
}

float attention_scale(const Settings& settings, const Architecture& architecture, size_t head_size, size_t layer) {
  if (architecture.has_multipliers) return settings.real("attention_multiplier", 1);
  const double size = settings.positive("query_pre_attn_scalar", static_cast<double>(head_size));
  const double divisor = settings.value("scale_attn_by_inverse_layer_idx", false) ? static_cast<double>(layer + 1) : 1;
  return static_cast<float>((settings.value("scale_attn_weights", true) ? 1 / std::sqrt(size) : 1) / divisor);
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
  return attention;
}

DeltaNetSpec read_delta_net(const Settings& settings) {
  constexpr size_t most_taps = 16;
  const DeltaNetSpec delta{.key_heads = settings.count("linear_num_key_heads", 1024, 16),
                           .value_heads = settings.count("linear_num_value_heads", 1024, 32),
                           .key_size = settings.count("linear_key_head_dim", max_head_size, 128),
                           .value_size = settings.count("linear_value_head_dim", max_head_size, 128),
                           .taps = settings.count("linear_conv_kernel_dim", most_taps, 4),
                           .tiled_heads = settings.value("gguf_tiled_heads", false)};
  if (delta.value_heads % delta.key_heads != 0 || delta.channels() > max_width) {
    settings.refuse(fmt::format("{} value heads of size {} on {} key heads of size {} is not a usable shape",
                                delta.value_heads, delta.value_size, delta.key_heads, delta.key_size));
  }
  return delta;
}

bool attends(const Settings& settings, const ModelConfig& config, size_t layer) {
  if (!config.architecture->delta_net) return true;
  if (settings.has("layer_types")) return listed_type(settings, config, layer) != "linear_attention";
  return (layer + 1) % settings.count("full_attention_interval", 1024, 4) == 0;
}

MixerSpec read_mixer(const Settings& settings, const ModelConfig& config, size_t layer) {
  if (attends(settings, config, layer)) return read_attention(settings, config, layer);
  return read_delta_net(settings);
}

bool is_routed(const Settings& settings, const Architecture& architecture, size_t layer) {
  if (architecture.reads("first_k_dense_replace") && layer < settings.count_or_zero("first_k_dense_replace", 1024)) {
    return false;
  }
  const auto dense_layers = settings.value<std::vector<double>>("mlp_only_layers", {});
  if (dense_layers.size() > 1024) settings.refuse("mlp_only_layers lists more than 1024 layers");
  return architecture.has_experts && (layer + 1) % settings.count("decoder_sparse_step", 1024, 1) == 0 &&
         std::ranges::count(dense_layers, static_cast<double>(layer)) == 0;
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
  if (architecture.reads("n_group")) read_groups(settings, rule);
  return rule;
}

std::vector<FfnSpec> read_ffns(const Settings& settings, const ModelConfig& config, size_t layer) {
  const Architecture& architecture = *config.architecture;
  const bool routed = is_routed(settings, architecture, layer), gated = architecture.gated;
  const char* size = routed && settings.has("moe_intermediate_size") ? "moe_intermediate_size" : "intermediate_size";
  const size_t neurons = settings.count(size, max_width, gated ? 0 : 4 * config.width);
  std::vector<FfnSpec> ffns = {{.neurons = neurons, .gated = gated}};
  if (!routed) return ffns;
  ffns.front().router = read_router(settings, architecture);
  // Shared experts are stored as one.
  if (architecture.reads("n_shared_experts") && settings.truthy("n_shared_experts")) {
    ffns.push_back({.neurons = neurons * settings.count("n_shared_experts", max_width / neurons), .gated = gated});
  }
  if (architecture.reads("shared_expert_intermediate_size")) {
    ffns.push_back({.neurons = settings.count("shared_expert_intermediate_size", max_width), .has_output_gate = true});
  }
  return ffns;
}

LayerSpec read_layer(const Settings& settings, const ModelConfig& config, size_t index) {
  LayerSpec layer{
      .index = index,
      .width = config.width,
      .mixer = read_mixer(settings, config, index),
      .ffns = read_ffns(settings, config, index),
      .parallel_branches = settings.value("parallel_attn", false) || settings.value("new_decoder_architecture", false),
      .has_norm_biases = config.architecture->layer_norm,
      .has_output_norms = config.architecture->branch_norms};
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
  if (config.positions == Positions::rope) {
    config.ropes = read_ropes(settings, config, read_heads(settings, config.width).head_size);
  }
  config.rope_adjacent = settings.value("gguf_permuted", false);
  for (size_t layer = 0; layer < config.layers; ++layer) config.specs.push_back(read_layer(settings, config, layer));
  if (config.positions != Positions::alibi) return;
  const AttentionSpec attention = read_attention(settings, config, 0);
  config.alibi_slopes = alibi_slopes(attention.heads, attention.scale);
}

}  // namespace hotrow
