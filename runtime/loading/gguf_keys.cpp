#include "runtime/loading/gguf_keys.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace hotrow {
namespace {

// llama.cpp's name for a key, and Ollama's.
constexpr std::pair<std::string_view, std::string_view> ollama_names[] = {
    {"rope.freq_base", "rope.global.freq_base"},
    {"rope.freq_base_swa", "rope.local.freq_base"},
    {"rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"},
    {"rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"},
    {"rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"},
    {"attention.temperature_scale", "rope.scaling_beta"},
    {"expert_weights_norm", "norm_top_k_prob"},
};

double width_per_head(const GgufKeys& keys) {
  return std::floor(keys.number("embedding_length") / std::max(keys.number("attention.head_count"), 1.0));
}

void amend_llama(GgufKeys& keys) {
  keys.assume("rope.freq_base", 10000);  // with experts too
  // Ollama writes this even where heads have another size. RoPE covers the whole head in every Llama.
  if (keys.number("attention.key_length") > 0 && keys.number("rope.dimension_count") == width_per_head(keys)) {
    keys.replace("rope.dimension_count", keys.number("attention.key_length"));
  }
  // No converter records the window of Mistral 7B v0.1 and its fine-tunes. Later versions have another base, and none.
  constexpr std::pair<std::string_view, double> first_mistral[] = {
      {"block_count", 32},       {"feed_forward_length", 14336}, {"attention.head_count_kv", 8},
      {"context_length", 32768}, {"rope.freq_base", 10000},      {"expert_count", 0}};
  if (std::ranges::all_of(first_mistral, [&](const auto& key) { return keys.number(key.first) == key.second; })) {
    keys.assume("attention.sliding_window", 4096);
  }
}

void amend_mistral3(GgufKeys& keys) { keys.assume("rope.freq_base", 10000); }

void amend_qwen3moe(GgufKeys& keys) { keys.assume("expert_weights_norm", 1); }

void amend_glm4moe(GgufKeys& keys) { keys.assume("expert_weights_norm", 0); }

void amend_granite(GgufKeys& keys) {
  keys.require("rope.scaling.finetuned", 1);  // for Granite, false means no RoPE
  if (keys.number("expert_count") > 0) keys.require("expert_shared_feed_forward_length", 0);
}

// Early conversions of Phi-3 mini and medium 4k leave the window out.
void amend_phi3(GgufKeys& keys) {
  const double layers = keys.number("block_count");
  if (keys.number("context_length") == 4096 && (layers == 32 || layers == 40)) {
    keys.assume("attention.sliding_window", 2047);
  }
}

bool is_ollama_gemma3(const GgufKeys& keys) {
  const GgufHeader& header = keys.header();
  for (const char* key : {"gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base", "gemma3.mm.tokens_per_image",
                          "tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"}) {
    if (header.has(key)) return true;
  }
  return !keys.has("attention.layer_norm_rms_epsilon") ||
         std::ranges::any_of(header.tensors(), is_vision_tensor, &GgufHeader::Tensor::name);
}

void amend_gemma3(GgufKeys& keys) {
  const double layers = keys.number("block_count");
  if (layers == 62) keys.replace("query_pre_attn_scalar", width_per_head(keys));  // the 27B; no file records it
  if (!is_ollama_gemma3(keys)) return;
  // Ollama leaves out the linear scaling that gives the 4B, 12B and 27B their context.
  if (keys.number("context_length") >= 131072) keys.assume("rope.scaling.factor", 8);
  // Its first converter, which made the published 1B, wrote Gemma 2's cap for models that have none.
  const bool first_converter = layers == 26 || keys.header().has("gemma3.rope.global.freq_base");
  if (first_converter && keys.number("final_logit_softcapping") == 30) keys.replace("final_logit_softcapping", 0);
}

// The model's own values are those of its first layer. Each layer's are read with for_layers().
void amend_gemma4(GgufKeys& keys) {
  for (const char* key : {"attention.head_count_kv", "feed_forward_length"}) {
    if (keys.has(key)) keys.replace(key, keys.for_layers(key, 1).front());
  }
}

// Its keys describe the latents as one large head, or in early files the heads that they stand for.
void amend_deepseek2(GgufKeys& keys) {
  const double rope_size = keys.number("rope.dimension_count");
  keys.assume("attention.key_length_mla", keys.number("attention.key_length"));
  keys.assume("attention.value_length_mla", keys.number("attention.value_length"));
  keys.replace("attention.key_length_nope", std::max(0.0, keys.number("attention.key_length_mla") - rope_size));
  for (const char* key : {"attention.key_length", "attention.value_length"}) keys.replace(key, rope_size);

  const bool has_selection_bias = std::ranges::any_of(keys.header().tensors(), [](const GgufHeader::Tensor& tensor) {
    return tensor.name.ends_with(".exp_probs_b.bias");
  });
  if (keys.number("expert_gating_func") == 0)
    keys.replace("expert_gating_func", has_selection_bias ? sigmoid_gating : softmax_gating);
  if (keys.number("expert_gating_func") != sigmoid_gating) keys.require("expert_gating_func", softmax_gating);
  keys.assume("expert_weights_norm", 0);
  for (const char* key : {"expert_weights_scale", "expert_group_count", "expert_group_used_count"}) {
    if (keys.number(key) == 0) keys.replace(key, 1);
  }

  keys.require("rope.scaling.attn_factor", 1);
  // The converter writes a tenth of mscale_all_dim, and leaves out mscale, which is the same in every such model.
  constexpr auto multiplier = "rope.scaling.yarn_log_multiplier";
  keys.replace(multiplier, 10 * keys.number(multiplier));
  keys.assume("rope.scaling.mscale", keys.number(multiplier));
}

void amend_granite_hybrid(GgufKeys& keys) { keys.assume("rope.scaling.finetuned", 1); }

void amend_nemotron_h(GgufKeys& keys) {
  keys.assume("expert_weights_norm", 0);
  keys.assume("attention.layer_norm_rms_epsilon", keys.number("attention.layer_norm_epsilon"));
  // The converter writes one, which need not fit a head, although there is no RoPE.
  if (keys.number("attention.key_length") > 0)
    keys.replace("rope.dimension_count", keys.number("attention.key_length"));
}

void amend_gpt_oss(GgufKeys& keys) {
  keys.assume("attention.sliding_window", 128);
  constexpr auto original_context = "rope.scaling.original_context_length";  // Ollama's converter could write 0
  if (keys.number(original_context) == 0) keys.replace(original_context, 4096);
  if (keys.has("rope.freq_base")) keys.require("rope.freq_base_swa", keys.number("rope.freq_base"));
}

constexpr std::pair<std::string_view, void (*)(GgufKeys&)> amendments[] = {
    {"llama", amend_llama},           {"mistral3", amend_mistral3},
    {"qwen3moe", amend_qwen3moe},     {"granite", amend_granite},
    {"granitemoe", amend_granite},    {"phi3", amend_phi3},
    {"glm4moe", amend_glm4moe},       {"gemma3", amend_gemma3},
    {"gemma4", amend_gemma4},         {"gemma4-assistant", amend_gemma4},
    {"deepseek2", amend_deepseek2},   {"granitehybrid", amend_granite_hybrid},
    {"nemotron_h", amend_nemotron_h}, {"nemotron_h_moe", amend_nemotron_h},
    {"gpt-oss", amend_gpt_oss},       {"gptoss", amend_gpt_oss}};

}  // namespace

GgufKeys::GgufKeys(const GgufHeader& header)
    : header_(header), architecture_(header.text("general.architecture").value_or("")) {
  for (const auto& [name, amend] : amendments) {
    if (name == architecture_) amend(*this);
  }
}

std::string GgufKeys::full(std::string_view key) const {
  std::string name = fmt::format("{}.{}", architecture_, key);
  for (const auto& [usual, ollama] : ollama_names) {
    if (usual != key || header_.has(name)) continue;
    if (std::string other = fmt::format("{}.{}", architecture_, ollama); header_.has(other)) return other;
  }
  return name;
}

bool GgufKeys::has(std::string_view key) const { return amended_.contains(key) || header_.has(full(key)); }

double GgufKeys::number(std::string_view key) const {
  if (const auto found = amended_.find(key); found != amended_.end()) return found->second;
  const std::string name = full(key);
  std::vector<double> values =
      header_.is_list(name) ? header_.numbers(name) : std::vector{header_.number(name).value_or(0)};
  if (std::erase(values, 0) > 0 && values.empty()) return 0;
  if (values.empty() || !(values.front() >= 0 && values.front() < 1e30)) {
    header_.refuse(fmt::format("{} must be a positive number", name));
  }
  if (std::count(values.begin(), values.end(), values.front()) == std::ssize(values)) return values.front();
  header_.refuse(fmt::format("{} differs from layer to layer, which is not supported", name), "use another model");
}

std::vector<double> GgufKeys::for_layers(std::string_view key, size_t layers) const {
  const std::string name = full(key);
  std::vector<double> values = header_.is_list(name) ? header_.numbers(name) : std::vector(layers, number(key));
  if (values.size() < layers)
    header_.refuse(fmt::format("{} has {} values for {} layers", name, values.size(), layers));
  values.resize(layers);
  return values;
}

size_t GgufKeys::count(std::string_view key, size_t limit, size_t fallback) const {
  if (!has(key) && fallback > 0) return fallback;
  if (!has(key)) header_.refuse(fmt::format("the key {} is missing", full(key)));
  const double value = number(key);
  if (value >= 1 && value <= static_cast<double>(limit) && value == std::floor(value)) {
    return static_cast<size_t>(value);
  }
  header_.refuse(fmt::format("{} is {}, but must be a whole number from 1 to {}", full(key), value, limit));
}

void GgufKeys::require(std::string_view key, double supported) const {
  if (!has(key) || number(key) == supported) return;
  header_.refuse(fmt::format("{} is {:g}, and only {:g} is supported", full(key), number(key), supported),
                 "use a model without that setting");
}

void GgufKeys::replace(std::string_view key, double value) { amended_[std::string(key)] = value; }

void GgufKeys::assume(std::string_view key, double value) {
  if (!has(key)) replace(key, value);
}

bool is_vision_tensor(std::string_view name) { return name.starts_with("v.") || name.starts_with("mm."); }

}  // namespace hotrow
