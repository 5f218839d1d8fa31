#include "runtime/model/config.h"

#include <algorithm>
#include <bit>

#include "runtime/model/config_keys.h"
#include "runtime/model/settings.h"
#include "runtime/weights/scalar.h"

namespace hotrow {
namespace {

constexpr std::pair<std::string_view, Activation> activations[] = {
    {"silu", Activation::silu},           {"swish", Activation::silu},
    {"relu", Activation::relu},           {"relu_both", Activation::relu_both},
    {"gelu", Activation::gelu_erf},       {"gelu_new", Activation::gelu_tanh},
    {"gelu_fast", Activation::gelu_tanh}, {"gelu_pytorch_tanh", Activation::gelu_tanh}};

// Returns ModelConfig::scale_block.
std::array<size_t, 2> read_quantization(const Json& quantization, const Settings& settings,
                                        const Architecture& architecture) {
  const auto method = quantization.value("quant_method", std::string("an unnamed method"));
  const auto refuse = [&](const std::string& what) {
    settings.refuse(fmt::format("the weights are already quantised with {:.60}, which is not supported", what),
                    "use the model's original weights, an FP8 or W8A8 copy, or a GGUF file");
  };
  const auto is_set = [](const Json& object, const char* key) { return !object.value(key, Json()).empty(); };
  Json block = quantization.value("weight_block_size", Json());
  if (method == "compressed-tensors") {
    const auto format = quantization.value("format", std::string("no format"));
    if (format != "float-quantized" && format != "int-quantized" && format != "naive-quantized")
      refuse(method + " as " + format);
    if (is_set(quantization, "transform_config")) refuse(method + " and transforms");
    for (const Json& group : quantization.value("config_groups", Json::object())) {
      const Json& weights = group.at("weights");
      if (weights.value("num_bits", 8) != 8 || weights.value("actorder", Json()) == "group")
        refuse(method + " in fewer bits or another order");
      if (is_set(weights, "block_structure")) block = weights.at("block_structure");
      if (weights.value("strategy", Json()) == "group") block = {1, weights.at("group_size")};
    }
  } else if (method != "fp8" && (method != "mxfp4" || !architecture.gpt_oss)) {
    refuse(method);
  }
  if (block.is_null()) return {};
  const Json sizes = {{"the block's outputs", block.at(0)}, {"the block's inputs", block.at(1)}};
  const Settings named = settings.about(sizes);
  return {named.count("the block's outputs", max_width), named.count("the block's inputs", max_width)};
}

NeuronRule read_neuron(const Settings& settings, const Architecture& architecture) {
  if (architecture.gpt_oss) {
    return {Activation::clamped_swish, true, settings.real("swiglu_alpha", 1.702), settings.real("swiglu_limit", 7)};
  }
  const auto name = settings.value<std::string>("hidden_act", "silu");
  for (const auto& [spelling, activation] : activations) {
    if (spelling != name) continue;
    return {activation == Activation::relu && architecture.relu_on_up ? Activation::relu_both : activation,
            architecture.gated};
  }
  settings.refuse(fmt::format("hidden_act \"{:.40}\" is not supported", name), "use a model with silu, relu or gelu");
}

void read_sizes(const Settings& settings, ModelConfig& config) {
  config.layers = settings.count("num_hidden_layers", 1024);
  config.width = settings.count("hidden_size", max_width);
  config.vocabulary = settings.count("vocab_size", 1 << 21);
  config.vocabulary_width = settings.count("word_embed_proj_dim", config.width, config.width);
  config.max_context = settings.count("max_position_embeddings", 1 << 24, 2048);
  config.heads = settings.count("num_attention_heads", 1024);
  const bool one_kv_head = settings.value("multi_query", false) && !settings.value("new_decoder_architecture", false);
  config.kv_heads = one_kv_head ? 1 : settings.count("num_key_value_heads", config.heads, config.heads);
  config.head_size = settings.count("head_dim", max_head_size, config.width / config.heads);
  if (config.heads % config.kv_heads != 0 || config.heads * config.head_size > max_width) {
    settings.refuse(fmt::format("{} heads of size {} on {} KV heads is not a usable shape", config.heads,
                                config.head_size, config.kv_heads));
  }
}

bool is_windowed(const Settings& settings, const ModelConfig& config, size_t layer) {
  const Windows windows = config.architecture->windows;
  if (windows == Windows::none || !settings.has("sliding_window") || !settings.value("use_sliding_window", true)) {
    return false;
  }
  if (windows == Windows::all) return true;
  if (settings.has("layer_types")) {
    const auto types = settings.value<std::vector<std::string>>("layer_types", {});
    if (types.size() != config.layers) {
      settings.refuse(fmt::format("layer_types has {} values for {} layers", types.size(), config.layers));
    }
    return types[layer] == "sliding_attention";
  }
  if (windows == Windows::all_unless_listed) return true;
  if (windows == Windows::all_but_each_nth) return (layer + 1) % settings.count("sliding_window_pattern", 1024) != 0;
  return static_cast<double>(layer) >= settings.value("max_window_layers", 0.0);
}

float attention_scale(const Settings& settings, const ModelConfig& config, size_t layer) {
  if (config.architecture->has_multipliers) return settings.real("attention_multiplier", 1);
  const double size = settings.positive("query_pre_attn_scalar", static_cast<double>(config.head_size));
  const double divisor = settings.value("scale_attn_by_inverse_layer_idx", false) ? static_cast<double>(layer + 1) : 1;
  return static_cast<float>((settings.value("scale_attn_weights", true) ? 1 / std::sqrt(size) : 1) / divisor);
}

bool has_rope(const Settings& settings, const ModelConfig& config, size_t layer) {
  if (!config.architecture->reads("no_rope_layers")) return true;
  if (!settings.has("no_rope_layers")) return (layer + 1) % settings.count("no_rope_layer_interval", 1024) != 0;
  const auto flags = settings.value<std::vector<int>>("no_rope_layers", {});  // despite its name, 1 means RoPE
  if (flags.size() < config.layers || flags.size() > 1024) {
    settings.refuse(fmt::format("no_rope_layers has {} values for {} layers", flags.size(), config.layers));
  }
  return flags[layer] != 0;
}

LayerShape read_layer(const Settings& settings, const ModelConfig& config, size_t layer) {
  const Architecture& architecture = *config.architecture;
  LayerShape shape{config.width, config.heads * config.head_size, config.kv_heads * config.head_size};
  shape.gated = architecture.gated;
  const auto dense_layers = settings.value<std::vector<double>>("mlp_only_layers", {});
  if (dense_layers.size() > 1024) settings.refuse("mlp_only_layers lists more than 1024 layers");
  shape.has_router = architecture.has_experts && (layer + 1) % settings.count("decoder_sparse_step", 1024, 1) == 0 &&
                     std::count(dense_layers.begin(), dense_layers.end(), static_cast<double>(layer)) == 0;
  const bool own_size = shape.has_router && settings.has("moe_intermediate_size");
  shape.neurons = settings.count(own_size ? "moe_intermediate_size" : "intermediate_size", max_width,
                                 architecture.gated ? 0 : 4 * config.width);
  if (shape.has_router) {
    shape.experts = settings.count("num_local_experts", max_experts);
    shape.experts_used = settings.count("num_experts_per_tok", std::min(shape.experts, max_experts_used));
  }
  if (is_windowed(settings, config, layer)) {
    shape.window = settings.count("sliding_window", 1 << 24);
    shape.rope = architecture.local_rope ? 1 : 0;
  }
  if (!has_rope(settings, config, layer)) shape.rope = 1;
  shape.attention_scale = attention_scale(settings, config, layer);
  return shape;
}

void read_layers(const Settings& settings, ModelConfig& config) {
  for (size_t layer = 0; layer < config.layers; ++layer) config.shapes.push_back(read_layer(settings, config, layer));
  LayerShape& largest = config.largest = config.shapes.front();
  for (const LayerShape& shape : config.shapes) {
    const size_t neurons = std::max(largest.neurons, shape.neurons);
    if (shape.has_router) largest = shape;
    largest.neurons = neurons;
  }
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

void read_arithmetic(const Settings& settings, ModelConfig& config) {
  const Architecture& architecture = *config.architecture;
  config.tied_head = settings.value("tie_word_embeddings", false);
  for (const Role role : roles) config.biased[role] = settings.truthy(architecture.bias_settings[role]);
  config.neuron = read_neuron(settings, architecture);
  config.router_renormalizes = settings.value("norm_topk_prob", true);
  config.parallel_branches =
      settings.value("parallel_attn", false) || settings.value("new_decoder_architecture", false);
  config.norms_after = architecture.reads("do_layer_norm_before") && !settings.value("do_layer_norm_before", true);
  config.has_final_norm = !config.norms_after && !settings.value("_remove_final_layer_norm", false);
  config.norm_epsilon = settings.real("rms_norm_eps", 1e-6);
  config.qkv_limit = architecture.reads("clip_qkv") ? settings.real_or_zero("clip_qkv") : 0;
  config.logit_cap = settings.real_or_zero("final_logit_softcapping");
  if (architecture.scales_embedding) config.embedding_scale = std::sqrt(static_cast<float>(config.width));
  if (architecture.has_multipliers) {
    config.embedding_scale = settings.real("embedding_multiplier", 1);
    config.residual_scale = settings.real("residual_multiplier", 1);
    config.logit_scale = static_cast<float>(1 / settings.positive("logits_scaling", 1));
  }
  config.positions = settings.value("alibi", false) ? Positions::alibi : architecture.positions;
  if (config.positions == Positions::rope) config.ropes = read_ropes(settings, config);
  // Layers without RoPE have one whose angles are all zero.
  if (architecture.reads("no_rope_layers")) config.ropes.push_back({std::vector<float>(config.rope_pairs())});
  if (config.positions == Positions::alibi)
    config.alibi_slopes = alibi_slopes(config.heads, config.largest.attention_scale);
  config.rope_adjacent = settings.value("gguf_permuted", false);
}

ModelConfig config_from(const ResolvedConfig& resolved, std::string_view origin) {
  ModelConfig config{.architecture = resolved.architecture};
  const Settings settings(resolved.settings, origin);
  if (settings.has("quantization_config")) {
    config.scale_block = read_quantization(resolved.settings.at("quantization_config"), settings, *config.architecture);
  }
  read_sizes(settings, config);
  read_layers(settings, config);
  read_arithmetic(settings, config);
  return config;
}

}  // namespace

size_t ModelConfig::size(Vector vector, size_t layer) const {
  const LayerShape& shape = shapes[layer];
  switch (vector) {
    case Vector::attention_norm_bias:
    case Vector::ffn_norm_bias:
      return architecture->layer_norm ? width : 0;
    case Vector::attention_out_norm:
    case Vector::ffn_out_norm:
      return architecture->branch_norms ? width : 0;
    case Vector::query_norm:
    case Vector::key_norm:
      if (architecture->qk_norm == QkNorm::all_heads) return vector == Vector::query_norm ? shape.queries : shape.keys;
      return architecture->qk_norm == QkNorm::each_head ? head_size : 0;
    case Vector::sink_logits:
      return architecture->gpt_oss ? heads : 0;
    case Vector::router_bias:
      return architecture->gpt_oss ? shape.experts : 0;
    default:
      return width;
  }
}

size_t ModelConfig::layer_weights() const {
  size_t weights = 0;
  for (const LayerShape& shape : shapes) {
    for (const Role role : roles) weights += shape.matrices(role) * shape.inputs(role) * shape.outputs(role);
  }
  return weights;
}

size_t ModelConfig::active_layer_weights() const {
  size_t weights = 0;
  for (const LayerShape& shape : shapes) {
    for (const Role role : roles) weights += shape.uses_per_token(role) * shape.inputs(role) * shape.outputs(role);
  }
  return weights;
}

size_t ModelConfig::parameters() const { return layer_weights() + (tied_head ? 1 : 2) * vocabulary * vocabulary_width; }

void ModelConfig::rope_angles(size_t position, bool long_rope, float* out) const {
  for (size_t i = 0; i < ropes.size(); ++i) ropes[i].angles(position, long_rope, out + i * 2 * rope_pairs());
}

ModelConfig parse_config(std::string_view json, std::string_view origin, KeyScope scope) {
  return read_json(json, origin, Settings::damaged_fix, [&](Json document) {
    return config_from(resolve_config(std::move(document), origin, scope), origin);
  });
}

}  // namespace hotrow
