#include "tests/support/tiny_model.h"

#include <fmt/core.h>

#include <cmath>
#include <numeric>
#include <random>

#include "cpu/machine/isa.h"
#include "runtime/base/json.h"
#include "runtime/loading/model_folder.h"
#include "runtime/loading/packed_file.h"
#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

// Builds a safetensors file of seeded random tensors.
class RandomTensors {
 public:
  explicit RandomTensors(const TinyShape& shape) : type_(shape.type), seed_(shape.seed * 1000) {}

  // Unit inputs give outputs of about `gain`. `outlier` is added to the first weight.
  void matrix(const std::string& name, const std::vector<size_t>& shape, float gain = 1, float outlier = 0) {
    const size_t count = std::reduce(shape.begin(), shape.end(), size_t{1}, std::multiplies<>());
    std::vector<float> values = random_floats(count, ++seed_, gain / std::sqrt(static_cast<float>(shape.back())));
    values.front() += outlier;
    add(name, shape, values);
  }

  void vector(const std::string& name, size_t size, float mean) {
    std::vector<float> values = random_floats(size, ++seed_, 0.2F);
    for (float& value : values) value += mean;
    add(name, {size}, values);
  }

  std::string file() const {
    const std::string header = header_.dump();
    return bytes_in(uint64_t{header.size()}) + header + data_;
  }

 private:
  template <class T>
  static std::string bytes_in(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
  }

  void add(const std::string& name, const std::vector<size_t>& shape, const std::vector<float>& values) {
    const size_t start = data_.size();
    for (const float value : values) {
      if (type_ == WeightType::f32) data_ += bytes_in(value);
      if (type_ == WeightType::f16) data_ += bytes_in(to_half(value));
      if (type_ == WeightType::bf16) data_ += bytes_in(to_bfloat(value));
    }
    header_[name] = {{"dtype", name_of(type_)}, {"shape", shape}, {"data_offsets", {start, data_.size()}}};
  }

  WeightType type_;
  unsigned seed_;
  Json header_;
  std::string data_;
};

// Qwen3.5 adds the 1 itself.
float norm_mean(const TinyShape& shape) { return shape.is_hybrid() ? 0 : 1; }

void add_delta_net(RandomTensors& tensors, const std::string& prefix, const DeltaNetSpec& delta, size_t width) {
  tensors.matrix(prefix + "in_proj_qkv.weight", {delta.channels(), width});
  tensors.matrix(prefix + "in_proj_z.weight", {delta.values(), width});
  tensors.matrix(prefix + "in_proj_b.weight", {delta.value_heads, width});
  tensors.matrix(prefix + "in_proj_a.weight", {delta.value_heads, width});
  tensors.matrix(prefix + "conv1d.weight", {delta.channels(), 1, delta.taps});
  tensors.vector(prefix + "A_log", delta.value_heads, -1);
  tensors.vector(prefix + "dt_bias", delta.value_heads, 0);
  tensors.vector(prefix + "norm.weight", delta.value_size, 1);
  tensors.matrix(prefix + "out_proj.weight", {width, delta.values()}, 0.125F);  // adds about what attention does
}

void add_layer(RandomTensors& tensors, const TinyShape& shape, size_t layer) {
  const std::string prefix = fmt::format("model.layers.{}.", layer);
  const auto linear = [&](const std::string& name, size_t outputs, size_t inputs, float gain = 1, float outlier = 0) {
    tensors.matrix(prefix + name + ".weight", {outputs, inputs}, gain, outlier);
    if (shape.biases) tensors.vector(prefix + name + ".bias", outputs, 0);
  };
  constexpr float outlier = 8, branch_gain = 0.5F;
  const size_t width = shape.width, neurons = shape.neurons;
  const bool hybrid = shape.is_hybrid();
  tensors.vector(prefix + "input_layernorm.weight", width, norm_mean(shape));
  tensors.vector(prefix + "post_attention_layernorm.weight", width, norm_mean(shape));
  if (shape.is_recurrent(layer)) {
    add_delta_net(tensors, prefix + "linear_attn.", shape.delta_net(), width);
  } else {
    linear("self_attn.q_proj", (hybrid ? 2 : 1) * shape.heads * shape.head_size, width);
    linear("self_attn.k_proj", shape.kv_heads * shape.head_size, width);
    linear("self_attn.v_proj", shape.kv_heads * shape.head_size, width);
    linear("self_attn.o_proj", width, shape.heads * shape.head_size, branch_gain);
    if (hybrid) tensors.vector(prefix + "self_attn.q_norm.weight", shape.head_size, 0);
    if (hybrid) tensors.vector(prefix + "self_attn.k_norm.weight", shape.head_size, 0);
  }
  const auto ffn = [&](const std::string& name, size_t size) {
    linear(name + "gate_proj", size, width, 1, outlier);
    linear(name + "up_proj", size, width);
    linear(name + "down_proj", width, size, branch_gain);
  };
  if (shape.experts == 0 || (shape.shared_experts > 0 && layer == 0)) return ffn("mlp.", neurons);
  if (hybrid) {
    tensors.matrix(prefix + "mlp.gate.weight", {shape.experts, width}, 2);
    tensors.matrix(prefix + "mlp.shared_expert_gate.weight", {1, width});
    for (size_t expert = 0; expert < shape.experts; ++expert) ffn(fmt::format("mlp.experts.{}.", expert), neurons);
    return ffn("mlp.shared_expert.", neurons);
  }
  if (shape.shared_experts > 0) {
    tensors.matrix(prefix + "mlp.gate.weight", {shape.experts, width}, 2);
    tensors.vector(prefix + "mlp.gate.e_score_correction_bias", shape.experts, 0);
    for (size_t expert = 0; expert < shape.experts; ++expert) ffn(fmt::format("mlp.experts.{}.", expert), neurons / 3);
    return ffn("mlp.shared_experts.", shape.shared_experts * (neurons / 3));
  }
  tensors.matrix(prefix + "block_sparse_moe.router.layer.weight", {shape.experts, width}, 2);
  tensors.matrix(prefix + "block_sparse_moe.input_linear.weight", {shape.experts, 2 * neurons, width}, 1, outlier);
  tensors.matrix(prefix + "block_sparse_moe.output_linear.weight", {shape.experts, width, neurons}, branch_gain);
}

std::string weights_of(const TinyShape& shape) {
  RandomTensors tensors(shape);
  tensors.matrix("model.embed_tokens.weight", {shape.vocabulary, shape.width}, 2);
  if (!shape.tied_head) tensors.matrix("lm_head.weight", {shape.vocabulary, shape.width}, 2);
  tensors.vector("model.norm.weight", shape.width, norm_mean(shape));
  for (size_t layer = 0; layer < shape.layers; ++layer) add_layer(tensors, shape, layer);
  return tensors.file();
}

Json config_of(const TinyShape& shape) {
  Json config = {{"model_type", "llama"},
                 {"num_hidden_layers", shape.layers},
                 {"hidden_size", shape.width},
                 {"intermediate_size", shape.neurons},
                 {"num_attention_heads", shape.heads},
                 {"num_key_value_heads", shape.kv_heads},
                 {"head_dim", shape.head_size},
                 {"vocab_size", shape.vocabulary},
                 {"max_position_embeddings", shape.max_context},
                 {"tie_word_embeddings", shape.tied_head},
                 {"attention_bias", shape.biases},
                 {"mlp_bias", shape.biases},
                 {"hidden_act", shape.activation}};
  if (shape.is_hybrid()) {
    const DeltaNetSpec delta = shape.delta_net();
    config.update({{"model_type", "qwen3_5_text"},
                   {"partial_rotary_factor", static_cast<double>(shape.rope_size()) / shape.head_size},
                   {"full_attention_interval", shape.attention_interval},
                   {"linear_num_key_heads", delta.key_heads},
                   {"linear_num_value_heads", delta.value_heads},
                   {"linear_key_head_dim", delta.key_size},
                   {"linear_value_head_dim", delta.value_size}});
  }
  if (shape.experts == 0) return config;
  if (shape.is_hybrid()) {
    config.update({{"model_type", "qwen3_5_moe_text"},
                   {"num_experts", shape.experts},
                   {"num_experts_per_tok", shape.experts_used},
                   {"moe_intermediate_size", shape.neurons},
                   {"shared_expert_intermediate_size", shape.neurons}});
    return config;
  }
  if (shape.shared_experts > 0) {
    config.update({{"model_type", "glm4_moe"},
                   {"n_routed_experts", shape.experts},
                   {"num_experts_per_tok", shape.experts_used},
                   {"moe_intermediate_size", shape.neurons / 3},
                   {"n_shared_experts", shape.shared_experts},
                   {"n_group", 3},
                   {"topk_group", 2},
                   {"routed_scaling_factor", 0.7}});
    return config;
  }
  config.update({{"model_type", "granitemoe"},
                 {"num_local_experts", shape.experts},
                 {"num_experts_per_tok", shape.experts_used},
                 {"embedding_multiplier", 2},
                 {"attention_multiplier", 0.8 / std::sqrt(shape.head_size)},
                 {"residual_multiplier", 0.7},
                 {"logits_scaling", 1.25}});
  return config;
}

Json byte_tokenizer() {
  Json vocabulary;
  // Byte-level BPE spells an unprintable byte as the next free code point from U+0100.
  for (int byte = 0, spare = 0x100; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    vocabulary[Json::parse(fmt::format("\"\\u{:04x}\"", printable ? byte : spare++)).get<std::string>()] = byte;
  }
  return {{"pre_tokenizer", {{"type", "ByteLevel"}, {"add_prefix_space", false}}},
          {"decoder", {{"type", "ByteLevel"}}},
          {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}}}};
}

}  // namespace

DeltaNetSpec TinyShape::delta_net() const {
  return {.key_heads = delta_heads,
          .value_heads = 2 * delta_heads,
          .key_size = delta_size > 0 ? delta_size : 12,
          .value_size = delta_size > 0 ? delta_size : 10,
          .taps = 4};
}

std::string tiny_config(const TinyShape& shape) { return config_of(shape).dump(); }

std::string tiny_tokenizer() { return byte_tokenizer().dump(); }

void write_tiny_model(const Path& folder, const TinyShape& shape) {
  make_directories(folder);
  write_file_atomically(folder / "config.json", bytes_of(tiny_config(shape)));
  write_file_atomically(folder / "tokenizer.json", bytes_of(tiny_tokenizer()));
  write_file_atomically(folder / "model.safetensors", bytes_of(weights_of(shape)));
}

Model pack_tiny_model(const Path& folder, const Path& target, const PackOptions& options) {
  cpu::Team team(cpu::choose_kernels("auto"), 1);
  Reporter silent;
  pack_model(team, open_model_folder(folder), 0, options, target, silent);
  return open_packed_model(Container(target));
}

std::vector<Token> random_tokens(size_t count, size_t vocabulary, unsigned seed) {
  std::mt19937 engine(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(engine() % vocabulary);
  return tokens;
}

}  // namespace hotrow::test
