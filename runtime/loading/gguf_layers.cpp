#include "runtime/loading/gguf_layers.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/model/tensors.h"

namespace hotrow {
namespace {

constexpr auto recurrent_layers_key = "attention.recurrent_layers";

bool has_layer_with(const TensorStore& store, const Json& config, std::string_view tensor) {
  for (size_t layer = 0; layer < config.at("num_hidden_layers"); ++layer) {
    if (store.has(fmt::format("blk.{}.{}", layer, tensor))) return true;
  }
  return false;
}

// The key is a flag for each layer, or a period whose last layer has no window. A period of 0 has no last layer.
Json layer_types(const GgufKeys& keys, size_t layers) {
  const std::string key = keys.full(window_pattern_key);
  std::vector<double> windowed(layers, 1);
  if (keys.header().is_list(key)) {
    windowed = keys.header().numbers(key);
  } else if (keys.number(window_pattern_key) > 0) {
    const size_t period = keys.count(window_pattern_key, 1024);
    for (size_t layer = period - 1; layer < layers; layer += period) windowed[layer] = 0;
  }
  if (windowed.size() != layers) {
    keys.header().refuse(fmt::format("{} has {} values for {} layers", key, windowed.size(), layers));
  }
  Json types;
  for (const double flag : windowed) types.push_back(flag != 0 ? "sliding_attention" : "full_attention");
  return types;
}

Json recurrent_layer_types(const GgufKeys& keys, size_t layers) {
  Json types;
  for (const double flag : keys.for_layers(recurrent_layers_key, layers))
    types.push_back(flag != 0 ? "linear_attention" : "full_attention");
  return types;
}

// GGUF gives DeltaNet's sizes under Mamba's names.
void add_delta_net(const GgufKeys& keys, const Architecture& architecture, const TensorStore& store, size_t layers,
                   Json& config) {
  // Ollama files Qwen3-Next, whose heads keep their order, under Qwen3.5's name. Only Qwen3-Next has this tensor.
  const bool is_next = has_layer_with(store, config, "ssm_ba");
  const size_t value_heads = keys.count("ssm.time_step_rank", 1024);
  config.update({{"linear_num_key_heads", keys.count("ssm.group_count", 1024)},
                 {"linear_num_value_heads", value_heads},
                 {"linear_key_head_dim", keys.count("ssm.state_size", max_head_size)},
                 {"linear_value_head_dim", keys.count("ssm.inner_size", max_width) / value_heads},
                 {"linear_conv_kernel_dim", keys.count("ssm.conv_kernel", 1024)},
                 {"full_attention_interval", keys.count("full_attention_interval", 1024, 4)},
                 {"gguf_tiled_heads", architecture.gguf_tiles_heads && !is_next}});
  if (keys.has(recurrent_layers_key)) config["layer_types"] = recurrent_layer_types(keys, layers);
}

// The hash's integers are keys. They become tensors of the layer, as they are in a folder.
void add_ngrams(const GgufKeys& keys, TensorStore& store, size_t layers, Json& config) {
  const GgufHeader& header = keys.header();
  const std::vector<double> listed = header.numbers(keys.full("ple.layers"));
  if (listed.empty()) return;
  if (listed.size() > 1 || !(listed[0] >= 0 && listed[0] < static_cast<double>(layers))) {
    header.refuse(fmt::format("{} should name one of the {} layers", keys.full("ple.layers"), layers));
  }
  const auto layer = static_cast<size_t>(listed[0]);
  const NgramTensors& tensors = tensor_registry().ngram_table;
  const TensorStore::Shape& table = store.shape_of(std::string(tensors.in_gguf));
  const size_t length = keys.count("ple.ngram_size", 1024), heads = keys.count("ple.heads_per_ngram", 1024);
  config.update({{"ple_layer_ids", {layer + 1}},
                 {"ngram_size", length},
                 {"heads_per_ngram", heads},
                 {"ple_conv_kernel_size", keys.count("ple.conv_kernel", 1024)},
                 {"ple_embed_dim", (length - 1) * heads * keys.count("embedding_length_per_layer_input", max_width)},
                 {"gguf_ngram_end_token", keys.number("ple.eos_token_id")},
                 {"gguf_ngram_rows", table.front()}});
  for (const NgramTensors::Integers& integers : tensors.integers) {
    const Bytes bytes = header.wide_integers(keys.full(integers.names.gguf));
    store.add(fmt::format("blk.{}.{}", layer, integers.names.gguf),
              {header.origin(), "I64", {bytes.size() / sizeof(uint64_t)}, bytes});
  }
}

void add_streams(const GgufKeys& keys, TensorStore& store, size_t layers, Json& config) {
  const size_t rank = keys.count("hyper_connection.low_rank", max_width);
  config.update({{"hc_count", keys.count("hyper_connection.count", 1024)},
                 {"hc_lowrank", rank},
                 {"indexer_n_heads", keys.count("attention.indexer.head_count", 1024)},
                 {"indexer_head_dim", keys.count("attention.indexer.key_length", max_width)},
                 {"indexer_budget", keys.count("attention.indexer.top_k", 1 << 24)},
                 {"indexer_compress_ratio", keys.count("attention.compress_ratios", 1024)},
                 {"output_gate_type", "sigmoid"}});
  add_ngrams(keys, store, layers, config);
  for (size_t layer = 0; layer <= layers; ++layer) {  // with an MTP block
    for (const char* branch : {"attn", "ffn"}) {
      const std::string stem = fmt::format("blk.{}.hc_{}_", layer, branch);
      if (store.has(stem + "down_inject")) store.split(stem + "down_inject", rank, stem + "down", stem + "inject");
    }
  }
}

// For a model whose layers differ in their heads and their FFNs' widths.
void add_layer_overrides(const GgufKeys& keys, const TensorStore& store, size_t layers, Json& config) {
  const std::vector<double> kv_heads = keys.for_layers("attention.head_count_kv", layers);
  const std::vector<double> neurons = keys.for_layers("feed_forward_length", layers);
  config["layer_types"] = layer_types(keys, layers);
  for (size_t layer = 0; layer < layers; ++layer) {
    const bool windowed = config.at("layer_types").at(layer) == "sliding_attention";
    const auto has = [&](const char* tensor) { return store.has(fmt::format("blk.{}.{}", layer, tensor)); };
    config["per_layer_config"][std::to_string(layer)] = {
        {"head_dim", keys.number(windowed ? windowed_head_key : "attention.key_length")},
        {"num_key_value_heads", kv_heads[layer]},
        {"intermediate_size", neurons[layer]},
        {"attention_k_eq_v", !has("attn_v") && !has("attn_qkv")}};
  }
  config["last_layer_is_global"] = false;
  if (keys.number("rope.freq_base") > 0) config["rope_theta"] = keys.number("rope.freq_base");
  if (keys.number("rope.freq_base_swa") > 0) config["rope_local_base_freq"] = keys.number("rope.freq_base_swa");
  config["vocab_size_per_layer_input"] = config.at("vocab_size");
}

// A layer without KV heads is recurrent; but where each layer is one block, it is an FFN if it has neurons.
Json types_by_heads(const GgufKeys& keys, const Architecture& architecture, const TensorStore& store, size_t layers) {
  const std::vector<double> kv_heads = keys.for_layers("attention.head_count_kv", layers);
  const std::vector<double> neurons = keys.for_layers("feed_forward_length", layers);
  Json types;
  for (size_t layer = 0; layer < layers; ++layer) {
    if (architecture.single_blocks && neurons[layer] != 0) {
      // A file may have only the MTP block, which is like the layers.
      const size_t present = store.has(fmt::format("blk.{}.attn_norm", layer)) ? layer : layers;
      types.push_back(store.has(fmt::format("blk.{}.ffn_gate_inp", present)) ? "moe" : "mlp");
    } else {
      types.push_back(kv_heads[layer] != 0 ? "full_attention" : "linear_attention");
    }
  }
  return types;
}

void add_mamba(const GgufKeys& keys, const Architecture& architecture, const TensorStore& store, Json& config) {
  const size_t heads = keys.count("ssm.time_step_rank", 1024);
  config.update({{"mamba_num_heads", heads},
                 {"mamba_head_dim", keys.count("ssm.inner_size", max_width) / heads},
                 {"n_groups", keys.count("ssm.group_count", 1024)},
                 {"ssm_state_size", keys.count("ssm.state_size", 1024)},
                 {"conv_kernel", keys.count("ssm.conv_kernel", 1024)},
                 {"use_conv_bias", has_layer_with(store, config, "ssm_conv1d.bias")}});
  if (!architecture.optional_experts) return;
  config["num_local_experts"] = keys.number("expert_count");
  if (keys.number("expert_count") == 0 && keys.number("expert_shared_feed_forward_length") == 0) {
    config["shared_intermediate_size"] = keys.number("feed_forward_length");
  }
  config["position_embedding_type"] = keys.number("rope.scaling.finetuned") != 0 ? "rope" : "nope";
}

void add_short_convolution(const GgufKeys& keys, const TensorStore& store, Json& config) {
  config.update({{"conv_L_cache", keys.count("shortconv.l_cache", 1024)},
                 {"conv_bias", has_layer_with(store, config, "shortconv.conv.bias")},
                 {"use_expert_bias", has_layer_with(store, config, "exp_probs_b.bias")},
                 {"block_auto_adjust_ff_dim", false}});
}

}  // namespace

void add_layer_settings(const GgufKeys& keys, const Architecture& architecture, TensorStore& store, size_t layers,
                        Json& config) {
  if (architecture.reads("hc_count")) add_streams(keys, store, layers, config);
  if (architecture.reads("per_layer_config")) return add_layer_overrides(keys, store, layers, config);
  if (architecture.recurrence == Recurrence::delta_net) return add_delta_net(keys, architecture, store, layers, config);
  if (architecture.recurrence == Recurrence::none) {
    if (architecture.reads("layer_types") && keys.has(window_pattern_key))
      config["layer_types"] = layer_types(keys, layers);
    return;
  }
  config["layer_types"] = types_by_heads(keys, architecture, store, layers);
  if (architecture.recurrence == Recurrence::mamba) return add_mamba(keys, architecture, store, config);
  add_short_convolution(keys, store, config);
}

}  // namespace hotrow
