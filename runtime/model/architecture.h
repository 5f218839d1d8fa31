#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/model/layer_spec.h"

namespace hotrow {

enum class Positions { rope, learned, alibi, none };
// The mixer of the layers that do not attend.
enum class Recurrence { none, delta_net, mamba, short_convolution };
std::string_view name_of(Recurrence recurrence);
// Which layers have the sliding window, if there is one. layer_types replaces any of the last four.
enum class Windows { none, all, all_unless_listed, from_max_window_layers, all_but_each_nth, those_without_rope };

// The products that one setting gives a bias.
enum class BiasGroup { qkv, attention_out, ffn, recurrence };
constexpr std::array bias_groups = {BiasGroup::qkv, BiasGroup::attention_out, BiasGroup::ffn, BiasGroup::recurrence};
template <class T>
using PerBiasGroup = Table<BiasGroup, bias_groups.size(), T>;

// A key of config.json that hotrow obeys.
struct ConfigKey {
  ConfigKey(const char* key) : name(key), setting(key) {}
  ConfigKey(const char* key, const char* read_as) : name(key), setting(read_as) {}

  std::string_view name;
  std::string_view setting;  // Llama's name for it, which the readers use
};

// What sets a model type apart from Llama. Sizes come from its config, and tensors are found by any of their usual
// names (runtime/model/tensors.h).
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
  std::string defaults = "{}";
  PerBiasGroup<const char*> bias_settings{{"attention_bias", "attention_bias", "mlp_bias"}};  // null for none

  bool gguf_permutes = false;     // its converter reorders Q and K, so that RoPE rotates adjacent pairs
  bool gguf_tiles_heads = false;  // its converter reorders DeltaNet's value heads
  bool layer_norm = false;
  bool norms_add_one = false;  // to the weights that a folder stores
  bool branch_norms = false;   // on the outputs of attention and the FFN
  bool value_norm = false;     // without weights
  bool layer_scales = false;   // on the residual, after each layer
  QkNorm qk_norm = QkNorm::none;
  bool scales_embedding = false;  // by the root of the width
  bool has_multipliers = false;   // Granite's scales on embeddings, attention scores, branches and logits
  Positions positions = Positions::rope;
  size_t position_offset = 0;  // rows before the first in a learned table
  Windows windows = Windows::none;
  bool local_rope = false;             // windowed layers have a RoPE of their own
  bool attention_temperature = false;  // from its RoPE parameters
  bool gated = true;
  bool relu_on_up = false;     // a ReLU on the gate applies to the up projection too
  bool clamped_swish = false;  // in place of hidden_act
  bool null_logits = false;    // see AttentionSpec
  bool gated_attention = false;
  bool latent_attention = false;
  Recurrence recurrence = Recurrence::none;
  bool has_assistants = false;
  bool is_assistant = false;   // it drafts for another model, from that one's hidden state and KV cache
  bool single_blocks = false;  // each layer is a mixer or an FFN, as layer_types says

  bool has_experts = false;
  RouterRule router;                   // its score and biases; the settings give the rest
  bool experts_by_input = false;       // a folder stores each expert as [inputs, outputs]
  bool gate_and_up_alternate = false;  // in a tensor that holds both
  bool mxfp4_experts = false;          // a folder may hold them
  bool optional_experts = false;       // without them, the shared expert is the FFN
  bool experts_beside_ffn = false;     // the dense FFN is their shared expert, and each has norms of its own

  // Whether one of its keys gives that setting.
  bool reads(std::string_view setting) const;
};

// A model type whose text_config describes a language model, which is all that runs.
struct Multimodal {
  std::string_view name;
  std::string_view text_type;         // unless text_config names one
  std::string_view overrides = "{}";  // a JSON object: settings that transformers does not take from text_config
  const char* outer_key = nullptr;    // one that counts although it lies outside text_config
};

std::span<const Architecture> architectures();
std::span<const Multimodal> multimodal_types();

}  // namespace hotrow
