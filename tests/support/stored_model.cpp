#include "tests/support/stored_model.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "runtime/base/units.h"
#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

constexpr uint32_t gguf_ids[weight_types] = {0,  1,  30, 2,  3,  6,  7,  8,  10, 11, 12, 13, 14, 20, 23,
                                             39, 19, 29, 16, 17, 22, 18, 21, 34, 35, 40, 41, 42, 43};
constexpr size_t alignment = 32;
constexpr size_t pool_weights = MiB;

class GgufWriter {
 public:
  GgufWriter(const StoredContent& content, unsigned seed) : content_(content), seed_(seed * 1000) {}

  void key(std::string_view name, uint32_t type, const std::string& value) {
    keys_ += text(name) + raw(type) + value;
    ++key_count_;
  }
  void count(std::string_view name, size_t value) { key(name, 4, raw(static_cast<uint32_t>(value))); }

  void number(std::string_view name, float value) { key(name, 6, raw(value)); }

  // `q4_k_m_type` is the one that it has in such a file.
  void matrix(const std::string& name, const std::vector<size_t>& shape, float gain,
              WeightType q4_k_m_type = WeightType::q4_k) {
    WeightType type = content_.q4_k_m ? q4_k_m_type : next_type();
    while (shape.back() % format_of(type).weights != 0) type = next_type();
    tensors_.push_back({name + ".weight", shape, type, gain / std::sqrt(static_cast<float>(shape.back()))});
  }
  void floats(const std::string& name, const std::vector<size_t>& shape, float deviation, float mean) {
    tensors_.push_back({name, shape, WeightType::f32, deviation, mean});
  }

  void write(const Path& path) {
    std::string header = (content_.predictor_rank > 0 ? "PWRI" : "GGUF") + raw(uint32_t{3}) +
                         raw(uint64_t{tensors_.size()}) + raw(key_count_) + keys_;
    uint64_t size = 0;
    for (Tensor& tensor : tensors_) {
      header += text(tensor.name) + raw(static_cast<uint32_t>(tensor.shape.size()));
      for (auto axis = tensor.shape.rbegin(); axis != tensor.shape.rend(); ++axis) header += raw(uint64_t{*axis});
      header += raw(gguf_ids[static_cast<size_t>(tensor.type)]) + raw(tensor.offset = size);
      size += round_up(bytes_for(tensor.type, tensor.weights()), alignment);
    }
    const uint64_t start = round_up(header.size(), alignment);
    const File file(path, O_WRONLY | O_CREAT | O_TRUNC);
    file.write_at(0, bytes_of(header));
    file.resize(start + size);
    if (content_.sparse) return;
    for (const Tensor& tensor : tensors_) {
      if (tensor.weights() > pool_weights) {
        write_from_pool(file, start + tensor.offset, tensor);
      } else {
        file.write_at(start + tensor.offset, random_tensor(tensor));
      }
    }
  }

  template <class T>
  static std::string raw(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
  }
  static std::string text(std::string_view value) { return raw(uint64_t{value.size()}) + std::string(value); }

 private:
  struct Tensor {
    std::string name;
    std::vector<size_t> shape;
    WeightType type;
    float deviation;
    float mean = 0;
    uint64_t offset = 0;

    size_t rows() const { return std::reduce(shape.begin(), shape.end() - 1, size_t{1}, std::multiplies<>()); }
    size_t weights() const { return rows() * shape.back(); }
  };

  WeightType next_type() { return content_.types[turn_++ % content_.types.size()]; }

  std::vector<std::byte> random_tensor(const Tensor& tensor) {
    std::vector<std::byte> bytes =
        random_rows(tensor.type, tensor.rows(), tensor.shape.back(), tensor.deviation, ++seed_);
    if (tensor.mean == 0) return bytes;
    std::vector<float> values = random_floats(tensor.weights(), seed_, tensor.deviation);
    for (float& value : values) value += tensor.mean;
    from_floats(tensor.type, values, bytes.data());
    return bytes;
  }

  // Making blocks is slow, so a large tensor takes runs of them from a pool. Each run starts at a random block, which
  // makes rows and experts differ.
  void write_from_pool(const File& file, uint64_t start, const Tensor& tensor) {
    std::vector<std::byte>& pool = pools_[{tensor.type, tensor.deviation}];
    if (pool.empty()) pool = random_rows(tensor.type, 1, 2 * pool_weights, tensor.deviation, ++seed_);
    std::mt19937 random(++seed_);
    const BlockFormat format = format_of(tensor.type);
    for (size_t done = 0; done < tensor.weights(); done += pool_weights) {
      const size_t first_block = random() % (pool_weights / format.weights);
      const size_t bytes = bytes_for(tensor.type, std::min(pool_weights, tensor.weights() - done));
      file.write_at(start + bytes_for(tensor.type, done), std::span(pool).subspan(first_block * format.bytes, bytes));
    }
  }

  const StoredContent& content_;
  unsigned seed_;
  size_t turn_ = 0;
  std::string keys_;
  uint64_t key_count_ = 0;
  std::vector<Tensor> tensors_;
  std::map<std::pair<WeightType, float>, std::vector<std::byte>> pools_;  // by type and deviation
};

// SentencePiece in which token n is byte n, and the rest are unused.
void add_tokenizer(GgufWriter& file, uint64_t count) {
  constexpr int32_t unused_type = 5, byte_type = 6;
  std::string tokens = GgufWriter::raw(uint32_t{8}) + GgufWriter::raw(count),
              scores = GgufWriter::raw(uint32_t{6}) + GgufWriter::raw(count),
              types = GgufWriter::raw(uint32_t{5}) + GgufWriter::raw(count);
  for (uint64_t token = 0; token < count; ++token) {
    tokens += GgufWriter::text(token < 256 ? fmt::format("<0x{:02X}>", token) : fmt::format("[PAD{}]", token));
    scores += GgufWriter::raw(0.F);
    types += GgufWriter::raw(token < 256 ? byte_type : unused_type);
  }
  file.key("tokenizer.ggml.model", 8, GgufWriter::text("llama"));
  file.key("tokenizer.ggml.tokens", 9, tokens);
  file.key("tokenizer.ggml.scores", 9, scores);
  file.key("tokenizer.ggml.token_type", 9, types);
}

void add_delta_net(GgufWriter& file, const std::string& prefix, const DeltaNetSpec& delta, size_t width, float gain) {
  file.matrix(prefix + "attn_qkv", {delta.channels(), width}, 1, WeightType::q5_k);
  file.matrix(prefix + "attn_gate", {delta.values(), width}, 1);
  for (const char* name : {"ssm_beta", "ssm_alpha"}) file.matrix(prefix + name, {delta.value_heads, width}, 1);
  file.floats(prefix + "ssm_conv1d.weight", {delta.channels(), delta.taps}, 0.5F, 0);
  file.floats(prefix + "ssm_a", {delta.value_heads}, 0.02F, -0.2F);
  file.floats(prefix + "ssm_dt.bias", {delta.value_heads}, 0.2F, 0);
  file.floats(prefix + "ssm_norm.weight", {delta.value_size}, 0.2F, 1);
  file.matrix(prefix + "ssm_out", {width, delta.values()}, gain);
}

// Q4_K_M has six bits for `attn_v` and `ffn_down` in the first and the last eighth of the layers, and in every third
// between.
WeightType sensitive_type(size_t layer, size_t layers) {
  const bool more_bits = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
  return more_bits ? WeightType::q6_k : WeightType::q4_k;
}

void add_layer(GgufWriter& file, const TinyShape& shape, size_t rank, size_t layer) {
  const std::string prefix = fmt::format("blk.{}.", layer);
  const size_t width = shape.width, neurons = shape.neurons, queries = shape.heads * shape.head_size;
  // Many strong random layers would be chaotic, so that rounding alone changes the logits.
  const float branch_gain = std::min(0.5F, 5.F / static_cast<float>(shape.layers));
  const auto linear = [&](const std::string& name, std::vector<size_t> axes, float gain) {
    const bool sensitive = name == "attn_v" || name.starts_with("ffn_down");
    file.matrix(prefix + name, axes, gain, sensitive ? sensitive_type(layer, shape.layers) : WeightType::q4_k);
    axes.pop_back();
    if (shape.biases) file.floats(prefix + name + ".bias", axes, 0.2F, 0);
  };
  const auto norm = [&](const char* name, size_t size) { file.floats(prefix + name + ".weight", {size}, 0.2F, 1); };
  norm("attn_norm", width);
  norm(shape.is_hybrid() ? "post_attention_norm" : "ffn_norm", width);
  if (shape.is_recurrent(layer)) {
    add_delta_net(file, prefix, shape.delta_net(), width, branch_gain);
  } else {
    linear("attn_q", {(shape.is_hybrid() ? 2 : 1) * queries, width}, 1);
    for (const char* name : {"attn_k", "attn_v"}) linear(name, {shape.kv_heads * shape.head_size, width}, 1);
    linear("attn_output", {width, queries}, branch_gain);
    if (shape.is_hybrid()) norm("attn_q_norm", shape.head_size);
    if (shape.is_hybrid()) norm("attn_k_norm", shape.head_size);
  }
  const bool dense = shape.experts == 0 || (shape.shared_experts > 0 && layer == 0);
  const size_t shared_neurons = (shape.is_hybrid() ? 1 : shape.shared_experts) * neurons;
  if (!dense && shared_neurons > 0) {
    if (shape.is_hybrid()) {
      file.floats(prefix + "ffn_gate_inp_shexp.weight", {width}, 1 / std::sqrt(static_cast<float>(width)), 0);
    } else {
      file.floats(prefix + "exp_probs_b.bias", {shape.experts}, 0.2F, 0);
    }
    for (const char* name : {"ffn_gate_shexp", "ffn_up_shexp"}) linear(name, {shared_neurons, width}, 1);
    linear("ffn_down_shexp", {width, shared_neurons}, branch_gain);
  }
  if (!dense) {
    file.floats(prefix + "ffn_gate_inp.weight", {shape.experts, width}, 2 / std::sqrt(static_cast<float>(width)), 0);
    for (const char* name : {"ffn_gate_exps", "ffn_up_exps"}) linear(name, {shape.experts, neurons, width}, 1);
    return linear("ffn_down_exps", {shape.experts, width, neurons}, branch_gain);
  }
  for (const char* name : {"ffn_gate", "ffn_up"}) linear(name, {neurons, width}, 1);
  if (rank == 0) return linear("ffn_down", {width, neurons}, branch_gain);
  file.matrix(prefix + "ffn_down_t", {neurons, width},
              std::sqrt(static_cast<float>(width) / static_cast<float>(neurons)));
  file.matrix(prefix + "fc1", {rank, width}, 1);
  file.matrix(prefix + "fc2", {neurons, rank}, 1);
}

std::string architecture_of(const TinyShape& shape) {
  if (shape.is_hybrid()) return shape.experts > 0 ? "qwen35moe" : "qwen35";
  return shape.shared_experts > 0 ? "glm4moe" : "llama";
}

void add_hybrid_keys(GgufWriter& file, const TinyShape& shape) {
  const std::string prefix = architecture_of(shape) + ".";
  const DeltaNetSpec delta = shape.delta_net();
  file.count(prefix + "ssm.conv_kernel", delta.taps);
  file.count(prefix + "ssm.state_size", delta.key_size);
  file.count(prefix + "ssm.group_count", delta.key_heads);
  file.count(prefix + "ssm.time_step_rank", delta.value_heads);
  file.count(prefix + "ssm.inner_size", delta.values());
  file.count(prefix + "full_attention_interval", shape.attention_interval);
  file.count(prefix + "rope.dimension_count", shape.rope_size());
  const auto section = static_cast<int32_t>(divide_up(shape.rope_size(), 6));
  file.key(prefix + "rope.dimension_sections", 9,
           GgufWriter::raw(uint32_t{5}) + GgufWriter::raw(uint64_t{4}) +
               GgufWriter::raw(std::array{section, section, section, 0}));
  if (shape.experts == 0) return;
  file.count(prefix + "expert_feed_forward_length", shape.neurons);
  file.count(prefix + "expert_shared_feed_forward_length", shape.neurons);
}

}  // namespace

void write_stored_model(const Path& path, const TinyShape& shape, const StoredContent& content) {
  GgufWriter file(content, shape.seed);
  const std::string architecture = architecture_of(shape);
  file.key("general.architecture", 8, GgufWriter::text(architecture));
  const auto count = [&](const char* key, size_t value) { file.count(fmt::format("{}.{}", architecture, key), value); };
  count("block_count", shape.layers);
  count("context_length", shape.max_context);
  count("embedding_length", shape.width);
  count("feed_forward_length", shape.neurons);
  count("attention.head_count", shape.heads);
  count("attention.head_count_kv", shape.kv_heads);
  count("attention.key_length", shape.head_size);
  count("attention.value_length", shape.head_size);
  file.number(architecture + ".attention.layer_norm_rms_epsilon", 1e-6F);
  if (shape.is_hybrid()) add_hybrid_keys(file, shape);
  count("attention.sliding_window", shape.window);
  count("expert_count", shape.experts);
  count("expert_used_count", shape.experts_used);
  if (shape.shared_experts > 0) {
    count("expert_shared_count", shape.shared_experts);
    count("leading_dense_block_count", 1);
    count("expert_group_count", 3);
    count("expert_group_used_count", 2);
    count("expert_weights_norm", 1);
  }
  file.number("powerinfer.sparse_threshold", 0.3F);
  add_tokenizer(file, shape.vocabulary);
  file.matrix("token_embd", {shape.vocabulary, shape.width}, std::sqrt(static_cast<float>(shape.width)));
  if (!shape.tied_head) file.matrix("output", {shape.vocabulary, shape.width}, 2, WeightType::q6_k);
  file.floats("output_norm.weight", {shape.width}, 0.02F,
              shape.tied_head ? 2 / std::sqrt(static_cast<float>(shape.width)) : 1);
  for (size_t layer = 0; layer < shape.layers; ++layer) add_layer(file, shape, content.predictor_rank, layer);
  file.write(path);
}

}  // namespace hotrow::test
