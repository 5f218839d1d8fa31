#include "runtime/files/gguf_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/json.h"
#include "runtime/base/plain_text.h"
#include "runtime/model/config.h"

namespace hotrow {
namespace {

// Under the architecture's name. Writers put 0 for "none".
constexpr std::pair<const char*, const char*> optional_keys[] = {
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.layer_norm_epsilon", "rms_norm_eps"},
    {"attention.sliding_window", "sliding_window"},
    {"attention.clamp_kqv", "clip_qkv"},
    {"attention.scale", "attention_multiplier"},
    {"rope.freq_base", "rope_theta"},
    {"rope.freq_base_swa", "rope_local_base_freq"},
    {"expert_count", "num_local_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"embedding_scale", "embedding_multiplier"},
    {"residual_scale", "residual_multiplier"},
    {"logit_scale", "logits_scaling"},
    {"final_logit_softcapping", "final_logit_softcapping"},
};

// The keys of one architecture.
class Keys {
 public:
  explicit Keys(const GgufHeader& header) : header_(header), name_(header.text("general.architecture").value_or("")) {}
  std::string_view name() const { return name_; }
  std::string full(std::string_view key) const { return fmt::format("{}.{}", name_, key); }

  // 0 if it is absent. A list must have the same number for every layer.
  double number(std::string_view key) const {
    const std::string name = full(key);
    const std::vector<double> values =
        header_.is_list(name) ? header_.numbers(name) : std::vector{header_.number(name).value_or(0)};
    if (values.empty() || !(values.front() >= 0 && values.front() < 1e30)) {
      header_.refuse(fmt::format("{} must be a positive number", name));
    }
    if (std::count(values.begin(), values.end(), values.front()) == std::ssize(values)) return values.front();
    header_.refuse(fmt::format("{} differs from layer to layer, which is not supported", name), "use another model");
  }

  // With no fallback the key is required.
  size_t count(std::string_view key, size_t limit, size_t fallback = 0) const {
    if (!header_.has(full(key)) && fallback > 0) return fallback;
    if (!header_.has(full(key))) header_.refuse(fmt::format("the key {} is missing", full(key)));
    const double value = number(key);
    if (value >= 1 && value <= static_cast<double>(limit) && value == std::floor(value))
      return static_cast<size_t>(value);
    header_.refuse(fmt::format("{} is {}, but must be a whole number from 1 to {}", full(key), value, limit));
  }

 private:
  const GgufHeader& header_;
  std::string_view name_;
};

const Architecture& find_architecture(const GgufHeader& header, const Keys& keys) {
  std::vector<std::string_view> known;
  for (const Architecture& architecture : architectures()) {
    if (!architecture.gguf_name.empty()) known.push_back(architecture.gguf_name);
  }
  if (header.is_powerinfer()) known = {"llama", "bamboo", "falcon", "opt"};
  if (std::find(known.begin(), known.end(), keys.name()) == known.end()) {
    header.refuse(fmt::format("the architecture \"{}\" is not supported", printable(keys.name())),
                  fmt::format("use a model of one of these: {}", fmt::join(known, ", ")));
  }
  std::string_view kin;  // the model types that GGUF files under llama
  if (keys.name() == "llama" && keys.number("attention.sliding_window") > 0) kin = "mistral";
  if (keys.name() == "llama" && keys.number("expert_count") > 0 && !header.is_powerinfer()) kin = "mixtral";
  return *std::find_if(architectures().begin(), architectures().end(), [&](const Architecture& architecture) {
    return kin.empty() ? architecture.gguf_name == keys.name() : architecture.name == kin;
  });
}

Json rope_parameters(const GgufHeader& header, const Keys& keys, TensorStore& store, size_t head_size) {
  const size_t size = keys.count("rope.dimension_count", head_size, head_size);
  Json rope = {
      {"partial_rotary_factor", std::min(1.0, (static_cast<double>(size) + 0.5) / static_cast<double>(head_size))}};
  const auto copy = [&](const char* from, const char* to) {
    if (keys.number(from) > 0) rope[to] = keys.number(from);
  };
  copy("rope.scale_linear", "factor");
  copy("rope.scaling.factor", "factor");
  copy("rope.scaling.original_context_length", "original_max_position_embeddings");
  copy("rope.scaling.yarn_beta_fast", "beta_fast");
  copy("rope.scaling.yarn_beta_slow", "beta_slow");
  const std::string type = printable(header.text(keys.full("rope.scaling.type")).value_or("linear"));
  if (type != "none" && rope.contains("factor")) rope["rope_type"] = type;
  rope["truncate"] = keys.name() != "gpt-oss";
  if (store.has("rope_freqs")) rope["gguf_divisors"] = store.take_floats("rope_freqs", {size / 2});
  if (!store.has("rope_factors_long")) return rope;
  rope.update({{"rope_type", "longrope"},
               {"long_factor", store.take_floats("rope_factors_long", {size / 2})},
               {"short_factor", store.take_floats("rope_factors_short", {size / 2})}});
  copy("rope.scaling.attn_factor", "attention_factor");
  return rope;
}

}  // namespace

std::string gguf_config_json(const GgufHeader& header, TensorStore& store, std::string_view activation) {
  const Keys keys(header);
  const Architecture& architecture = find_architecture(header, keys);
  const size_t layers = keys.count("block_count", 1024), width = keys.count("embedding_length", max_width);
  const size_t heads = keys.count("attention.head_count", std::min<size_t>(width, 1024));
  const size_t head_size = keys.count("attention.key_length", max_head_size, width / heads);
  const size_t expert_neurons =
      keys.number("expert_feed_forward_length") > 0 ? keys.count("expert_feed_forward_length", max_width) : 0;
  const size_t neurons = expert_neurons > 0 ? expert_neurons : keys.count("feed_forward_length", max_width);
  const TensorStore::Shape& embedding = store.shape_of("token_embd");
  const size_t positions = keys.count("context_length", 1 << 24);             // OPT's counts every row of its table
  const bool gemma_27b = architecture.name == "gemma3_text" && layers == 62;  // files do not record its scale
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
                 {"query_pre_attn_scalar", gemma_27b ? width / heads : head_size},
                 {"attention_multiplier", 1 / std::sqrt(head_size)},
                 {"sliding_window", nullptr},
                 {"norm_topk_prob", architecture.name != "olmoe"},
                 {"tie_word_embeddings", true},  // unless there is a head
                 {"rope_theta", 10000},
                 {"rope_parameters", rope_parameters(header, keys, store, head_size)},
                 {"gguf_permuted", architecture.gguf_permutes}};
  for (const auto& [from, to] : optional_keys) {
    if (keys.number(from) > 0) config[to] = keys.number(from);
  }
  if (const std::string pattern = keys.full("attention.sliding_window_pattern"); header.is_list(pattern)) {
    const std::vector<double> flags = header.numbers(pattern);
    if (flags.size() != layers)
      header.refuse(fmt::format("{} has {} values for {} layers", pattern, flags.size(), layers));
    for (const double windowed : flags) {
      config["layer_types"].push_back(windowed != 0 ? "sliding_attention" : "full_attention");
    }
  } else if (header.has(pattern)) {
    config["sliding_window_pattern"] = keys.count("attention.sliding_window_pattern", 1024);
  }
  if (header.has(keys.full("expert_weights_norm"))) config["norm_topk_prob"] = keys.number("expert_weights_norm") != 0;
  if (architecture.has_multipliers && header.number(keys.full("rope.scaling.finetuned")) == 0.0) {
    header.refuse("this Granite has no RoPE, which is not supported", "use a Granite 3 model");
  }
  if (header.is_powerinfer()) config["hidden_act"] = "relu";
  if (!activation.empty()) config["hidden_act"] = activation;
  return config.dump();
}

}  // namespace hotrow
