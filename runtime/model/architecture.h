#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "runtime/model/roles.h"

namespace hotrow {

enum class QkNorm { none, each_head, all_heads };
enum class Positions { rope, learned, alibi };
// Which layers have the sliding window, if there is one. layer_types replaces any of the last three.
enum class Windows { none, all, all_unless_listed, from_max_window_layers, all_but_each_nth };

// A key of config.json that hotrow obeys.
struct ConfigKey {
  ConfigKey(const char* key) : name(key), setting(key) {}
  ConfigKey(const char* key, const char* read_as) : name(key), setting(read_as) {}

  std::string_view name;
  std::string_view setting;  // Llama's name for it, which the readers use
};

// What sets a model type apart from Llama. Sizes come from its config, and tensors are found by any of their usual
// names (runtime/files/tensor_names.h).
struct Architecture {
  std::string_view name;  // config.json's model_type
  // A config of this other type means this one if it has that key.
  struct {
    std::string_view type, key;
  } implied_by;
  std::vector<std::string_view> gguf_names;  // types that share one are told apart by the file's keys

  // The keys that change what transformers computes for this type. Any other is ignored, whatever it means to another
  // type. If two give one setting, the later wins.
  std::vector<ConfigKey> keys;
  // A JSON object: more such keys, each with the only value that is supported.
  std::string_view supported_only = "{}";
  // A JSON object: the settings that transformers assumes, where they are not Llama's. One with no key is a constant.
  std::string_view defaults = "{}";
  // The setting that gives each product a bias.
  PerRole<const char*> bias_settings{{"attention_bias", "attention_bias", "mlp_bias", "mlp_bias"}};

  bool gguf_permutes = false;  // its converter reorders Q and K, so that RoPE turns adjacent pairs
  bool layer_norm = false;
  bool norms_add_one = false;  // to the weights that a folder stores
  bool branch_norms = false;   // on the outputs of attention and the FFN
  QkNorm qk_norm = QkNorm::none;
  bool scales_embedding = false;  // by the root of the width
  bool has_multipliers = false;   // Granite's scales on embeddings, attention scores, branches and logits
  Positions positions = Positions::rope;
  size_t position_offset = 0;  // rows before the first in a learned table
  Windows windows = Windows::none;
  bool local_rope = false;  // windowed layers have a RoPE of their own
  bool gated = true;
  bool relu_on_up = false;  // a ReLU on the gate applies to the up projection too
  bool has_experts = false;
  bool gpt_oss = false;  // sink logits, a biased router, clamped neurons, and experts stored by input

  // Whether one of its keys gives that setting.
  bool reads(std::string_view setting) const;
};

// A model type whose text_config describes a language model, which is all that runs.
struct Multimodal {
  std::string_view name;
  std::string_view text_type;         // unless text_config names one
  std::string_view overrides = "{}";  // a JSON object: settings that transformers does not take from text_config
};

std::span<const Architecture> architectures();
std::span<const Multimodal> multimodal_types();

}  // namespace hotrow
