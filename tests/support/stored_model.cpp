#include "tests/support/stored_model.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/base/units.h"
#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

constexpr size_t alignment = 32;

class GgufWriter {
 public:
  GgufWriter(const StoredContent& content, unsigned seed) : content_(content), seed_(seed * 1000) {}

  void key(std::string_view name, uint32_t type, const std::string& value) {
    keys_ += text(name) + raw(type) + value;
    ++key_count_;
  }
  void count(std::string_view name, size_t value) { key(name, 4, raw(static_cast<uint32_t>(value))); }

  void matrix(const std::string& name, const std::vector<size_t>& shape, float gain) {
    WeightType type{};
    do {
      type = content_.types[turn_++ % content_.types.size()];
    } while (shape.back() % format_of(type).weights != 0);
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
      header += raw(gguf_id(tensor.type)) + raw(tensor.offset = size);
      size += round_up(bytes_for(tensor.type, tensor.rows() * tensor.shape.back()), alignment);
    }
    const uint64_t start = round_up(header.size(), alignment);
    const File file(path, O_WRONLY | O_CREAT | O_TRUNC);
    file.write_at(0, bytes_of(header));
    file.resize(start + size);
    for (const Tensor& tensor : tensors_) {
      if (content_.sparse) break;
      // A large tensor repeats its first rows, since making them is slow.
      const size_t width = tensor.shape.back(), rows = std::min(tensor.rows(), divide_up(MiB, width));
      std::vector<std::byte> bytes = random_rows(tensor.type, rows, width, tensor.deviation, ++seed_);
      if (tensor.mean != 0) {
        std::vector<float> values = random_floats(width, seed_, tensor.deviation);
        for (float& value : values) value += tensor.mean;
        from_floats(tensor.type, values, bytes.data());
      }
      for (size_t row = 0; row < tensor.rows(); row += rows) {
        file.write_at(start + tensor.offset + bytes_for(tensor.type, row * width),
                      std::span(bytes).first(bytes_for(tensor.type, std::min(rows, tensor.rows() - row) * width)));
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
  };

  const StoredContent& content_;
  unsigned seed_;
  size_t turn_ = 0;
  std::string keys_;
  uint64_t key_count_ = 0;
  std::vector<Tensor> tensors_;
};

// SentencePiece with only byte tokens: token n is byte n.
void add_tokenizer(GgufWriter& file) {
  constexpr uint64_t count = 256;
  std::string tokens = GgufWriter::raw(uint32_t{8}) + GgufWriter::raw(count),
              scores = GgufWriter::raw(uint32_t{6}) + GgufWriter::raw(count),
              types = GgufWriter::raw(uint32_t{5}) + GgufWriter::raw(count);
  for (uint64_t byte = 0; byte < count; ++byte) {
    tokens += GgufWriter::text(fmt::format("<0x{:02X}>", byte));
    scores += GgufWriter::raw(0.F);
    types += GgufWriter::raw(int32_t{6});
  }
  file.key("tokenizer.ggml.model", 8, GgufWriter::text("llama"));
  file.key("tokenizer.ggml.tokens", 9, tokens);
  file.key("tokenizer.ggml.scores", 9, scores);
  file.key("tokenizer.ggml.token_type", 9, types);
}

void add_layer(GgufWriter& file, const TinyShape& shape, size_t rank, size_t layer) {
  const std::string prefix = fmt::format("blk.{}.", layer);
  const size_t width = shape.width, neurons = shape.neurons, queries = shape.heads * shape.head_size;
  const auto linear = [&](const std::string& name, std::vector<size_t> axes, float gain) {
    file.matrix(prefix + name, axes, gain);
    axes.pop_back();
    if (shape.biases) file.floats(prefix + name + ".bias", axes, 0.2F, 0);
  };
  for (const char* norm : {"attn_norm", "ffn_norm"}) file.floats(prefix + norm + ".weight", {width}, 0.2F, 1);
  linear("attn_q", {queries, width}, 1);
  for (const char* name : {"attn_k", "attn_v"}) linear(name, {shape.kv_heads * shape.head_size, width}, 1);
  linear("attn_output", {width, queries}, 0.5F);
  const bool dense = shape.experts == 0 || (shape.shared_experts > 0 && layer == 0);
  if (!dense && shape.shared_experts > 0) {
    file.floats(prefix + "exp_probs_b.bias", {shape.experts}, 0.2F, 0);
    for (const char* name : {"ffn_gate_shexp", "ffn_up_shexp"})
      linear(name, {shape.shared_experts * neurons, width}, 1);
    linear("ffn_down_shexp", {width, shape.shared_experts * neurons}, 0.5F);
  }
  if (!dense) {
    file.floats(prefix + "ffn_gate_inp.weight", {shape.experts, width}, 2 / std::sqrt(static_cast<float>(width)), 0);
    for (const char* name : {"ffn_gate_exps", "ffn_up_exps"}) linear(name, {shape.experts, neurons, width}, 1);
    return linear("ffn_down_exps", {shape.experts, width, neurons}, 0.5F);
  }
  for (const char* name : {"ffn_gate", "ffn_up"}) linear(name, {neurons, width}, 1);
  if (rank == 0) return linear("ffn_down", {width, neurons}, 0.5F);
  file.matrix(prefix + "ffn_down_t", {neurons, width},
              std::sqrt(static_cast<float>(width) / static_cast<float>(neurons)));
  file.matrix(prefix + "fc1", {rank, width}, 1);
  file.matrix(prefix + "fc2", {neurons, rank}, 1);
}

}  // namespace

void write_stored_model(const Path& path, const TinyShape& shape, const StoredContent& content) {
  GgufWriter file(content, shape.seed);
  const std::string architecture = shape.shared_experts > 0 ? "glm4moe" : "llama";
  file.key("general.architecture", 8, GgufWriter::text(architecture));
  const auto count = [&](const char* key, size_t value) { file.count(fmt::format("{}.{}", architecture, key), value); };
  count("block_count", shape.layers);
  count("context_length", shape.max_context);
  count("embedding_length", shape.width);
  count("feed_forward_length", shape.neurons);
  count("attention.head_count", shape.heads);
  count("attention.head_count_kv", shape.kv_heads);
  count("attention.key_length", shape.head_size);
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
  file.key("powerinfer.sparse_threshold", 6, GgufWriter::raw(0.3F));
  add_tokenizer(file);
  file.matrix("token_embd", {shape.vocabulary, shape.width}, std::sqrt(static_cast<float>(shape.width)));
  if (!shape.tied_head) file.matrix("output", {shape.vocabulary, shape.width}, 2);
  file.floats("output_norm.weight", {shape.width}, 0.02F,
              shape.tied_head ? 2 / std::sqrt(static_cast<float>(shape.width)) : 1);
  for (size_t layer = 0; layer < shape.layers; ++layer) add_layer(file, shape, content.predictor_rank, layer);
  file.write(path);
}

}  // namespace hotrow::test
