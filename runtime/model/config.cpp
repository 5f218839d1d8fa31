#include "runtime/model/config.h"

#include <algorithm>

#include "runtime/model/config_keys.h"
#include "runtime/model/layer_settings.h"
#include "runtime/model/stream_settings.h"
#include "runtime/model/tensors.h"

namespace hotrow {
namespace {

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
      if (weights.value("num_bits", 8.0) != 8 || weights.value("actorder", Json()) == "group")
        refuse(method + " in fewer bits or another order");
      if (is_set(weights, "block_structure")) block = weights.at("block_structure");
      if (weights.value("strategy", Json()) == "group") block = {1, weights.at("group_size")};
    }
  } else if (method != "fp8" && (method != "mxfp4" || !architecture.mxfp4_experts)) {
    refuse(method);
  }
  if (block.is_null()) return {};
  const Json sizes = {{"the block's outputs", block.at(0)}, {"the block's inputs", block.at(1)}};
  const Settings named = settings.about(sizes);
  return {named.count("the block's outputs", max_width), named.count("the block's inputs", max_width)};
}

NeuronRule read_neuron(const Settings& settings, const Architecture& architecture) {
  if (architecture.clamped_swish) {
    return {.activation = Activation::clamped_swish,
            .sharpness = settings.real("swiglu_alpha", 1.702),
            .limit = settings.real("swiglu_limit", 7)};
  }
  const Activation activation = settings.activation("hidden_act");
  return {activation == Activation::relu && architecture.relu_on_up ? Activation::relu_both : activation,
          architecture.gated};
}

void read_sizes(const Settings& settings, ModelConfig& config) {
  config.layers = settings.count("num_hidden_layers", 1024);
  config.mtp_blocks = config.architecture->reads("num_mtp_layers") ? settings.count_or_zero("num_mtp_layers", 1024) : 0;
  config.width = settings.count("hidden_size", max_width);
  config.vocabulary = settings.count("vocab_size", 1 << 21);
  config.vocabulary_width = settings.count("word_embed_proj_dim", config.width, config.width);
  config.max_context = settings.count("max_position_embeddings", 1 << 24, 2048);
  if (config.architecture->is_assistant) config.assisted_width = settings.count("backbone_hidden_size", max_width / 2);
  config.streams = read_streams(settings, config);
  if (!config.architecture->reads("hidden_size_per_layer_input") || !settings.truthy("hidden_size_per_layer_input"))
    return;
  config.per_layer = {.size = settings.count("hidden_size_per_layer_input", max_width / config.layers),
                      .tokens = settings.count("vocab_size_per_layer_input", 1 << 21)};
  if (config.per_layer.tokens < config.vocabulary)
    settings.refuse("vocab_size_per_layer_input is less than vocab_size");
}

void read_arithmetic(const Settings& settings, ModelConfig& config) {
  const Architecture& architecture = *config.architecture;
  config.tied_head = settings.value("tie_word_embeddings", false);
  for (const BiasGroup group : bias_groups) {
    const char* setting = architecture.bias_settings[group];
    config.biased[group] = setting != nullptr && settings.truthy(setting);
  }
  config.neuron = read_neuron(settings, architecture);
  config.norms_after = architecture.reads("do_layer_norm_before") && !settings.value("do_layer_norm_before", true);
  config.has_final_norm = !config.norms_after && !settings.value("_remove_final_layer_norm", false);
  config.norm_epsilon = settings.real("rms_norm_eps", 1e-6);
  if (!architecture.is_assistant) config.logit_cap = settings.real_or_zero("final_logit_softcapping");
  if (architecture.scales_embedding) config.embedding_scale = std::sqrt(static_cast<float>(config.width));
  if (architecture.has_multipliers) {
    config.embedding_scale = settings.real("embedding_multiplier", 1);
    config.residual_scale = settings.real("residual_multiplier", 1);
    config.logit_scale = static_cast<float>(1 / settings.positive("logits_scaling", 1));
  }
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

// The block attends, and has experts if the model has any. Where each layer is one block, that takes two.
std::vector<LayerSpec> ModelConfig::mtp_specs() const {
  const auto attending = std::ranges::find_if(specs, &LayerSpec::attends);
  const auto with_ffns = std::ranges::find_if(
      specs, [&](const LayerSpec& spec) { return !spec.ffns.empty() && spec.has_router() == has_router(); });
  if (!architecture->reads("num_mtp_layers") || attending == specs.end() || with_ffns == specs.end()) return {};
  std::vector<LayerSpec> block = {*attending};
  if (architecture->single_blocks) block.push_back(*with_ffns);
  block.back().ffns = with_ffns->ffns;
  for (size_t i = 0; i < block.size(); ++i) {
    block[i].index = layers + i;
    block[i].complete();
  }
  return block;
}

size_t ModelConfig::mtp_weights() const {
  const ModelConfig block{.specs = mtp_specs()};
  const size_t own = 2 * width * width + 2 * streams.rank * residual_floats();
  return block.specs.empty() ? 0 : block.layer_weights() + block.side_weights() + own;
}

size_t ModelConfig::layer_weights() const {
  size_t weights = 0;
  for (const LayerSpec& layer : specs) {
    for (const ProductSpec& product : layer.products) weights += product.matrices * product.weights();
  }
  return weights;
}

size_t ModelConfig::active_layer_weights() const {
  size_t weights = 0;
  for (const LayerSpec& layer : specs) {
    for (const ProductSpec& product : layer.products) weights += product.uses_per_token * product.weights();
  }
  return weights;
}

size_t ModelConfig::side_weights() const {
  size_t weights = per_layer.tokens * layers * per_layer.size;
  for (const LayerSpec& layer : specs) {
    weights += layer.ngrams.rows * layer.ngrams.row_size;
    for (const SideTensor& tensor : tensor_registry().side) weights += tensor.shape(layer)[0] * tensor.shape(layer)[1];
  }
  return weights;
}

size_t ModelConfig::parameters() const {
  return layer_weights() + (tied_head ? 1 : 2) * vocabulary * vocabulary_width + side_weights();
}

// Experts get a predictor only where they have a layer of their own, as in Nemotron.
bool ModelConfig::can_predict_neurons(size_t layer) const {
  const LayerSpec& spec = specs[layer];
  return neuron.is_rectified() && spec.expert_latent_size() == 0 &&
         (spec.has_router() ? !spec.has_mixer() && spec.ffns.size() == 2 : spec.ffns.size() == 1);
}

bool ModelConfig::shares_cache(size_t layer) const {
  return std::ranges::any_of(specs, [&](const LayerSpec& spec) { return spec.attention().cache_source == layer; });
}

size_t ModelConfig::first_stateless_layer() const {
  size_t first = layers;
  while (first > 0 && specs[first - 1].attention().cache_source) --first;
  return first;
}

size_t ModelConfig::angle_count() const {
  size_t count = 0;
  for (const Rope& rope : ropes) count += 2 * rope.frequencies.size();
  return count;
}

void ModelConfig::rope_angles(size_t position, bool long_rope, float* out) const {
  for (const Rope& rope : ropes) {
    rope.angles(position, long_rope, out);
    out += 2 * rope.frequencies.size();
  }
}

std::string with_finite_numbers(std::string_view json) {
  constexpr std::string_view infinity = "Infinity", finite = "1e300   ";  // errors then give the same positions
  std::string text(json);
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (in_string && text[i] == '\\') {
      ++i;
    } else if (!in_string && json.substr(i).starts_with(infinity)) {
      text.replace(i, infinity.size(), finite);
    }
  }
  return text;
}

ModelConfig parse_config(std::string_view json, std::string_view origin, KeyScope scope) {
  return read_json(with_finite_numbers(json), origin, Settings::damaged_fix, [&](Json document) {
    return config_from(resolve_config(std::move(document), origin, scope), origin);
  });
}

}  // namespace hotrow
