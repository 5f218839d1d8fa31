#include "runtime/model/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/base/json.h"

namespace hotrow {
namespace {

constexpr auto damaged_fix = "restore the file from the model's publisher";
constexpr size_t max_width = 65535;  // packed rows name their input in 16 bits

// Typed, range-checked access to one JSON object. A null counts as absent.
class Settings {
 public:
  Settings(const Json& object, std::string_view origin) : object_(object), origin_(origin) {}

  bool has(const char* key) const { return object_.contains(key) && !object_.at(key).is_null(); }
  Settings child(const char* key) const { return {object_.at(key), origin_}; }

  template <class T>
  T value(const char* key, const T& fallback) const {
    return has(key) ? object_.at(key).get<T>() : fallback;
  }

  // With no fallback the key is required.
  double positive(const char* key, double fallback = 0) const {
    if (!has(key) && fallback == 0) refuse(fmt::format("{} is missing", key), damaged_fix);
    if (!has(key)) return fallback;
    const Json& number = object_.at(key);
    if (!number.is_number() || !(number.get<double>() > 0) || number.get<double>() > 1e30) {
      refuse(fmt::format("{} must be a positive number, not {:.40}", key, number.dump()), damaged_fix);
    }
    return number.get<double>();
  }

  size_t count(const char* key, size_t limit, size_t fallback = 0) const {
    const double number = positive(key, static_cast<double>(fallback));
    if (number > static_cast<double>(limit) || number != std::floor(number)) {
      refuse(fmt::format("{} is {}, but must be a whole number up to {}", key, number, limit), damaged_fix);
    }
    return static_cast<size_t>(number);
  }

  [[noreturn]] void refuse(const std::string& problem, const std::string& fix) const {
    throw Error(fmt::format("{}: {}", origin_, problem), fix);
  }

 private:
  const Json& object_;
  std::string_view origin_;
};

const Architecture& find_architecture(const Settings& settings) {
  const auto type = settings.value<std::string>("model_type", "");
  std::vector<std::string_view> names;
  for (const Architecture& architecture : architectures()) {
    if (architecture.name == type) return architecture;
    names.push_back(architecture.name);
  }
  settings.refuse(fmt::format("model_type \"{}\" is not supported", type),
                  fmt::format("use a model of one of these types: {}", fmt::join(names, ", ")));
}

Activation find_activation(const Settings& settings) {
  const auto name = settings.value<std::string>("hidden_act", "silu");
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "relu") return Activation::relu;
  settings.refuse(fmt::format("hidden_act \"{}\" is not supported", name), "use a model with silu or relu");
}

std::vector<float> rope_frequencies(const Settings& settings, const ModelConfig& config) {
  const char* key = settings.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const Settings rope = settings.has(key) ? settings.child(key) : settings;
  const auto theta = static_cast<float>(rope.positive("rope_theta", settings.positive("rope_theta", 10000)));
  const auto type = rope.value("rope_type", rope.value<std::string>("type", "default"));
  if (type != "default" && type != "linear" && type != "llama3") {
    settings.refuse(fmt::format("RoPE scaling \"{}\" is not supported", type),
                    "use a model with default, linear or llama3 RoPE");
  }
  std::vector<float> frequencies(config.head_size / 2);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double frequency = 1 / std::pow(theta, static_cast<float>(2 * i) / static_cast<float>(config.head_size));
    double unscaled_share = type == "linear" ? 0 : 1;
    if (type == "llama3") {
      const double turns = rope.positive("original_max_position_embeddings") * frequency / (2 * std::numbers::pi);
      const double low = rope.positive("low_freq_factor"), high = rope.positive("high_freq_factor");
      unscaled_share = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
    }
    const double factor = type == "default" ? 1 : rope.positive("factor");
    frequencies[i] = static_cast<float>(frequency * (unscaled_share + (1 - unscaled_share) / factor));
  }
  return frequencies;
}

void read_shape(const Settings& settings, ModelConfig& config) {
  config.layers = settings.count("num_hidden_layers", 1024);
  config.width = settings.count("hidden_size", max_width);
  config.neurons = settings.count("intermediate_size", max_width);
  config.vocabulary = settings.count("vocab_size", 1 << 21);
  config.max_context = settings.count("max_position_embeddings", 1 << 24, 2048);
  config.heads = settings.count("num_attention_heads", 1024);
  config.kv_heads = settings.count("num_key_value_heads", config.heads, config.heads);
  config.head_size = settings.count("head_dim", max_head_size, config.width / config.heads);
  if (config.heads % config.kv_heads != 0 || config.head_size % 2 != 0 || config.size(Dim::queries) > max_width) {
    settings.refuse(fmt::format("{} heads of size {} on {} KV heads is not a usable shape", config.heads,
                                config.head_size, config.kv_heads),
                    damaged_fix);
  }
  if (config.has_router()) {
    config.experts = settings.count("num_local_experts", max_experts, 8);
    config.experts_used = settings.count("num_experts_per_tok", std::min(config.experts, max_experts_used), 2);
  }
}

ModelConfig config_from(const Settings& settings) {
  ModelConfig config{.architecture = &find_architecture(settings)};
  if (settings.has("quantization_config")) {
    const auto method = settings.child("quantization_config").value<std::string>("quant_method", "an unnamed method");
    settings.refuse(fmt::format("the weights are already quantised with {}, which is not supported", method),
                    "use the model's original BF16, F16 or F32 weights");
  }
  read_shape(settings, config);
  config.tied_head = settings.value("tie_word_embeddings", false);
  config.activation = find_activation(settings);
  config.norm_epsilon = static_cast<float>(settings.positive("rms_norm_eps", 1e-6));
  config.attention_scale = static_cast<float>(1 / std::sqrt(config.head_size));
  if (config.architecture->has_multipliers) {
    config.embedding_scale = static_cast<float>(settings.positive("embedding_multiplier", 1));
    config.attention_scale = static_cast<float>(settings.positive("attention_multiplier", 1));
    config.residual_scale = static_cast<float>(settings.positive("residual_multiplier", 1));
    config.logit_scale = static_cast<float>(1 / settings.positive("logits_scaling", 1));
  }
  config.rope_frequencies = rope_frequencies(settings, config);
  return config;
}

void collect_end_of_text(const Json& document, EndOfText& end) {
  if (document.contains("eos_token_id")) {
    for (const Json& id : document.at("eos_token_id")) end.ids.push_back(id.get<Token>());  // a list, one id or null
  }
  if (document.contains("eos_token") && !document.at("eos_token").is_null()) {
    const Json& token = document.at("eos_token");
    end.texts.push_back((token.is_object() ? token.at("content") : token).get<std::string>());
  }
}

}  // namespace

size_t ModelConfig::size(Dim dim) const {
  switch (dim) {
    case Dim::queries:
      return heads * head_size;
    case Dim::keys:
      return kv_heads * head_size;
    case Dim::neurons:
      return neurons;
    case Dim::gate_and_up:
      return 2 * neurons;
    default:
      return width;
  }
}

size_t ModelConfig::inputs(Role role) const {
  if (role == Role::attention_out) return size(Dim::queries);
  return role == Role::down ? neurons : width;
}

size_t ModelConfig::outputs(Role role) const {
  if (role == Role::qkv) return size(Dim::queries) + 2 * size(Dim::keys);
  return role == Role::gate_up ? size(Dim::gate_and_up) : width;
}

size_t ModelConfig::layer_weights() const {
  size_t weights = 0;
  for (const Role role : roles) weights += layers * matrices(role) * inputs(role) * outputs(role);
  return weights;
}

size_t ModelConfig::active_layer_weights() const {
  size_t weights = 0;
  for (const Role role : roles) weights += layers * uses_per_token(role) * inputs(role) * outputs(role);
  return weights;
}

size_t ModelConfig::parameters() const { return layer_weights() + (tied_head ? 1 : 2) * vocabulary * width; }

void ModelConfig::rope_angles(size_t position, float* out) const {
  for (size_t i = 0; i < rope_frequencies.size(); ++i) {
    const float angle = static_cast<float>(position) * rope_frequencies[i];
    out[i] = std::cos(angle);
    out[rope_frequencies.size() + i] = std::sin(angle);
  }
}

uint64_t ModelConfig::kv_bytes_seen(size_t position, size_t tokens) const {
  return (tokens * position + tokens * (tokens + 1) / 2) * 2 * size(Dim::keys) * 2;
}

ModelConfig parse_config(std::string_view json, std::string_view origin) {
  return read_json(json, origin, damaged_fix, [&](const Json& document) { return config_from({document, origin}); });
}

EndOfText parse_end_of_text(const Documents& documents, std::string_view origin) {
  EndOfText end;
  for (const char* name :
       {"config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"}) {
    const auto found = documents.find(name);
    if (found == documents.end()) continue;
    read_json(found->second, fmt::format("{}/{}", origin, name), damaged_fix,
              [&](const Json& document) { collect_end_of_text(document, end); });
  }
  return end;
}

}  // namespace hotrow
