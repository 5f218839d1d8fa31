#include "runtime/model/config_keys.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/model/settings.h"

namespace hotrow {
namespace {

// Like Architecture::supported_only, for the keys that transformers reads for every type.
constexpr auto always_supported_only = R"({"is_causal": true, "per_layer_config": {}, "configuration_files": []})";

bool has_value(const Json& object, std::string_view key) { return object.contains(key) && !object.at(key).is_null(); }

Json language_model_of(Json document) {
  const auto types = multimodal_types();
  const auto type = std::ranges::find(types, document.value("model_type", ""), &Multimodal::name);
  if (type == types.end()) return document;
  Json text = has_value(document, "text_config") ? document.at("text_config") : Json::object();
  text.emplace("model_type", type->text_type);
  if (has_value(document, "quantization_config")) text["quantization_config"] = document["quantization_config"];
  text["tie_word_embeddings"] = document.value("tie_word_embeddings", Json(true));
  if (type->outer_key != nullptr && has_value(document, type->outer_key))
    text[type->outer_key] = document[type->outer_key];
  text.update(Json::parse(type->overrides));
  return text;
}

const Architecture& architecture_of(const Json& document, std::string_view origin, KeyScope scope) {
  const Settings settings(document, origin);
  const auto type = settings.value<std::string>("model_type", "");
  const auto table = architectures();
  const auto named = std::ranges::find(table, type, &Architecture::name);
  if (named == table.end()) {
    std::vector<std::string_view> names;
    for (const Architecture& architecture : table) {
      if (!architecture.is_assistant) names.push_back(architecture.name);
    }
    settings.refuse(fmt::format("model_type \"{:.40}\" is not supported", type),
                    fmt::format("use a model of one of these types: {}", fmt::join(names, ", ")));
  }
  const auto implied = std::ranges::find_if(table, [&](const Architecture& architecture) {
    return architecture.implied_by.type == type && has_value(document, architecture.implied_by.key);
  });
  return scope == KeyScope::own && implied != table.end() ? *implied : *named;
}

[[noreturn]] void refuse_value(const Settings& settings, std::string_view key, const Json& value) {
  settings.refuse(fmt::format("{} is {:.60}, which is not supported", key, dump_json(value)),
                  "use a model without that setting");
}

// Layers can differ only in the shape of their heads.
void refuse_unsupported_overrides(const Settings& settings) {
  if (!settings.has("per_layer_config")) return;
  for (const Json& layer : settings.at("per_layer_config")) {
    if (layer.size() == layer.count("head_dim") + layer.count("num_key_value_heads")) continue;
    refuse_value(settings, "per_layer_config", settings.at("per_layer_config"));
  }
}

void refuse_unsupported(const Json& document, const Architecture& architecture, std::string_view origin) {
  const Settings settings(document, origin);
  Json supported = Json::parse(always_supported_only);
  supported.update(Json::parse(architecture.supported_only));
  if (architecture.reads("per_layer_config")) {
    supported.erase("per_layer_config");
    refuse_unsupported_overrides(settings);
  }
  for (const auto& [key, value] : supported.items()) {
    if (has_value(document, key) && document.at(key) != value) refuse_value(settings, key, document.at(key));
  }
  const auto weights = settings.value<std::string>("transformers_weights", "model.safetensors");
  if (weights != "model.safetensors" && weights != "model.safetensors.index.json") {
    refuse_value(settings, "transformers_weights", weights);
  }
}

bool has_layer_type(const Architecture& architecture, const Json& type) {
  if (type == "full_attention" || type == "attention") return true;
  if (type == "indexed_attention" || type == "qwen_sparse_attention") return architecture.reads("indexer_budget");
  if (architecture.single_blocks && (type == "mlp" || type == "moe")) return true;
  if (architecture.recurrence == Recurrence::none) return type == "sliding_attention";
  if (architecture.recurrence == Recurrence::short_convolution) return type == "conv";
  return type == "linear_attention" || (type == "mamba" && architecture.recurrence == Recurrence::mamba);
}

// Where each layer is one block, a pattern can spell their types, and it is the types that give their number.
void resolve_blocks(Json& settings, std::string_view origin) {
  if (!has_value(settings, "layer_types")) {
    constexpr std::string_view letters = "M*-E";
    constexpr std::array types = {"linear_attention", "full_attention", "mlp", "moe"};
    const Json pattern = settings.at("hybrid_override_pattern");
    const auto spelled = pattern.get<std::string>();
    if (spelled.size() > 1024 || spelled.find_first_not_of(letters) != spelled.npos) {
      refuse_value({settings, origin}, "hybrid_override_pattern", pattern);
    }
    for (const char letter : spelled) settings["layer_types"].push_back(types[letters.find(letter)]);
  }
  settings["num_hidden_layers"] = settings["layer_types"].size();
}

// transformers takes partial_rotary_factor into every type's RoPE parameters. Where the model does not support it,
// plain RoPE ignores it, and a scaled one fails. Proportional RoPE gives it a meaning of its own.
void drop_partial_rope(Json& rope, const Json& document, const Settings& settings) {
  constexpr auto key = "partial_rotary_factor";
  if (!rope.is_object()) return;
  const Json share = rope.value(key, document.value(key, Json()));
  const Json type = rope.value("rope_type", rope.value("type", Json("default")));
  if (type == "proportional") {
    rope[key] = share;
    return;
  }
  if (type != "default" && !share.is_null() && share != 1) refuse_value(settings, key, share);
  rope.erase(key);
}

// Brings rope_parameters to the form that the architecture has: one object, or one for each kind of layer.
void resolve_rope(Json& own, const Json& document, const Architecture& architecture, std::string_view origin) {
  const Settings settings(document, origin);
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (own.contains(key) && own.at(key).empty()) own.erase(key);  // null too: the default applies
  }
  if (own.contains("rope_parameters")) {
    Json& rope = own.at("rope_parameters");
    const bool by_layer = rope.contains("full_attention") || rope.contains("sliding_attention");
    const bool differ =
        rope.contains("sliding_attention") && rope.at("sliding_attention") != rope.value("full_attention", Json());
    if (architecture.local_rope ? !by_layer : differ) refuse_value(settings, "rope_parameters", rope);
    if (architecture.local_rope && own.contains("rope_scaling") && has_value(rope, "full_attention")) {
      Json& scaling = own.at("rope_scaling");
      if (scaling.contains("type")) scaling.emplace("rope_type", scaling.at("type"));
      scaling.insert(rope.at("full_attention").begin(), rope.at("full_attention").end());  // its own values stay
    }
  }
  if (architecture.reads("partial_rotary_factor")) return;
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (!own.contains(key)) continue;
    drop_partial_rope(own.at(key), document, settings);
    for (Json& for_layers : own.at(key)) drop_partial_rope(for_layers, document, settings);
  }
}

// A null replaces the default, unless it is under another name than Llama's.
void copy_key(const Json& document, const ConfigKey& key, Json& settings) {
  if (has_value(document, key.name) || (document.contains(key.name) && key.name == key.setting)) {
    settings[key.setting] = document.at(key.name);
  }
}

Json own_settings(const Json& document, const Architecture& architecture, std::string_view origin) {
  refuse_unsupported(document, architecture, origin);
  Json own = Json::object();
  for (const ConfigKey& key : architecture.keys) copy_key(document, key, own);
  for (const Json& type : own.value("layer_types", Json())) {
    if (!has_layer_type(architecture, type)) refuse_value({document, origin}, "one of layer_types", type);
  }
  resolve_rope(own, document, architecture, origin);
  return own;
}

Json all_settings(Json document) {
  for (const Architecture& architecture : architectures()) {
    for (const ConfigKey& key : architecture.keys) {
      if (has_value(document, key.name)) document[key.setting] = Json(document.at(key.name));
    }
  }
  return document;
}

}  // namespace

ResolvedConfig resolve_config(Json document, std::string_view origin, KeyScope scope) {
  document = language_model_of(std::move(document));
  const Architecture& architecture = architecture_of(document, origin, scope);
  Json settings = Json::parse(architecture.defaults);
  settings.update(scope == KeyScope::own ? own_settings(document, architecture, origin) : all_settings(document));
  if (architecture.single_blocks) resolve_blocks(settings, origin);
  return {&architecture, std::move(settings)};
}

}  // namespace hotrow
