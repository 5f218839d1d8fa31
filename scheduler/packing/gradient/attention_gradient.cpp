#include "scheduler/packing/gradient/attention_gradient.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace hotrow {
namespace {

// For the query at `position`: its scores become shares, and the gradient at the shares becomes that at q . k.
void back_through_softmax(const Model& model, const MixerRecord& record, size_t head, size_t position, float* shares,
                          float* slopes) {
  const AttentionSpec& attention = model.config.specs[record.layer].attention();
  const std::vector<float>& null_logits = model.layers[record.layer].vectors[Vector::null_logits];
  const float alibi = model.config.alibi_slopes.empty() ? 0 : model.config.alibi_slopes[head];
  const float null_logit = null_logits.empty() ? -INFINITY : null_logits[head];
  const size_t first = attention.first_seen(position), end = position + 1;
  const float scale = attention.scale * attention.temperature.at(static_cast<uint32_t>(position));
  for (size_t p = first; p < end; ++p) {
    shares[p] = shares[p] * scale - alibi * static_cast<float>(position - p);
  }
  const float peak = std::max(null_logit, *std::max_element(shares + first, shares + end));
  float total = std::exp(null_logit - peak), mean_slope = 0;
  for (size_t p = first; p < end; ++p) {
    shares[p] = std::exp(std::max(shares[p] - peak, -40.F));
    total += shares[p];
  }
  for (size_t p = first; p < end; ++p) {
    shares[p] /= total;
    mean_slope += shares[p] * slopes[p];
  }
  for (size_t p = 0; p < record.tokens; ++p) {
    if (p < first || p >= end) shares[p] = 0;
    slopes[p] = shares[p] * (slopes[p] - mean_slope) * scale;
  }
}

}  // namespace

HeadPass::HeadPass(const cpu::Kernels& kernels, const Model& model, const MixerRecord& record, size_t key_size,
                   size_t value_size)
    : kernels_(kernels),
      model_(model),
      record_(record),
      key_size_(key_size),
      value_size_(value_size),
      transposed_keys_(key_size, record.tokens),
      transposed_values_(value_size, record.tokens),
      shares_(record.tokens, record.tokens),
      slopes_(record.tokens, record.tokens) {}

void HeadPass::set_keys_and_values(Operand keys, Operand values) {
  keys_ = keys;
  values_ = values;
  for (size_t t = 0; t < record_.tokens; ++t) {
    for (size_t d = 0; d < key_size_; ++d) transposed_keys_[d][t] = keys.values[t][d];
    for (size_t d = 0; d < value_size_; ++d) transposed_values_[d][t] = values.values[t][d];
  }
}

void HeadPass::take_back(size_t head, Operand queries, RowsView at_outputs) const {
  const size_t tokens = record_.tokens;
  const auto add = [&](RowsView left, bool transposed, RowsView right, RowsView sums, size_t n, size_t k) {
    kernels_.add_product({left.data, transposed ? 1 : left.stride, transposed ? left.stride : 1, right.data,
                          right.stride, sums.data, sums.stride, tokens, n, k});
  };
  std::fill(shares_[0], shares_[tokens], 0.F);
  std::fill(slopes_[0], slopes_[tokens], 0.F);
  add(queries.values, false, transposed_keys_, shares_, tokens, key_size_);
  add(at_outputs, false, transposed_values_, slopes_, tokens, value_size_);
  for (size_t t = 0; t < tokens; ++t) back_through_softmax(model_, record_, head, t, shares_[t], slopes_[t]);
  add(shares_, true, at_outputs, values_.gradient, value_size_, tokens);
  add(slopes_, false, keys_.values, queries.gradient, key_size_, tokens);
  add(slopes_, true, queries.values, keys_.gradient, key_size_, tokens);
}

void back_through_rope(const cpu::Kernels& kernels, const ModelConfig& config, const AttentionSpec& attention,
                       const float* angles, float* head) {
  const size_t pairs = attention.rope_pairs;
  const float *cos = angles + attention.first_angle, *sin = cos + pairs;
  std::array<float, max_attention_head_size> values;
  std::transform(sin, sin + pairs, values.begin(), std::negate<>());
  kernels.rope(head, cos, values.data(), pairs);
  if (!config.rope_adjacent) return;
  std::copy_n(head, 2 * pairs, values.begin());
  for (size_t i = 0; i < pairs; ++i) {
    head[2 * i] = values[i];
    head[2 * i + 1] = values[pairs + i];
  }
}

void back_through_norm(const cpu::Norm& norm, const float* x, float* gradient) {
  const auto size = static_cast<float>(norm.size);
  const bool centred = norm.bias != nullptr;
  const float mean = centred ? std::reduce(x, x + norm.size) / size : 0;
  float energy = 0, along = 0, total = 0;
#pragma omp simd reduction(+ : energy, along, total)
  for (size_t i = 0; i < norm.size; ++i) {
    gradient[i] *= norm.weight[i];
    total += gradient[i];
    along += gradient[i] * (x[i] - mean);
    energy += (x[i] - mean) * (x[i] - mean);
  }
  const float variance = energy / size + norm.epsilon, scale = 1 / std::sqrt(variance);
  const float shift = centred ? total / size : 0, stretch = along / size / variance;
#pragma omp simd
  for (size_t i = 0; i < norm.size; ++i) gradient[i] = scale * (gradient[i] - shift - stretch * (x[i] - mean));
}

void back_through_output_gate(const AttentionSpec& attention, const MixerRecord& record, RowsView gated,
                              RowsView attended, RowsView qkv) {
  for (size_t t = 0; t < record.tokens; ++t) {
    for (size_t i = 0; i < attention.queries(); ++i) {
      const float sigmoid = RouterRule::logistic(record.projected[t][attention.first_gate() + i]);
      qkv[t][attention.first_gate() + i] = attended[t][i] * gated[t][i] * (1 - sigmoid);
      attended[t][i] *= sigmoid;
    }
  }
}

// The clamp that a few models put on qkv is seldom reached, and is left out.
void back_through_attention(cpu::Team& team, const Model& model, const MixerRecord& record, RowsView attended,
                            RowsView qkv) {
  const ModelConfig& config = model.config;
  const AttentionSpec& attention = config.specs[record.layer].attention();
  const size_t tokens = record.tokens;
  const size_t size = attention.head_size, sharing = attention.heads_per_kv_head();
  const auto operand = [&](size_t index) {  // among the heads of the queries, the keys and the values
    return HeadPass::Operand{record.prepared.from_column(index * size), qkv.from_column(index * size)};
  };
  std::vector<HeadPass> passes;
  passes.reserve(team.threads());
  while (passes.size() < team.threads()) passes.emplace_back(team.kernels(), model, record, size, size);
  team.run(attention.kv_heads, [&](size_t kv_head, size_t thread) {
    const size_t key = attention.heads + kv_head;
    passes[thread].set_keys_and_values(operand(key), operand(key + attention.kv_heads));
    for (size_t head = kv_head * sharing; head < (kv_head + 1) * sharing; ++head) {
      passes[thread].take_back(head, operand(head), attended.from_column(head * size));
    }
  });

  const Rows angles(team.threads(), config.angle_count());
  team.run(tokens, [&](size_t t, size_t thread) {
    float *keys = qkv[t] + attention.queries(), *values = keys + attention.keys();
    if (attention.cache_source) {
      team.kernels().add_scaled(record.at_shared[t], keys, 1, 2 * attention.keys());
    } else if (record.at_shared.data != nullptr) {
      team.kernels().add_scaled(keys, record.at_shared[t], 1, 2 * attention.keys());
    }
    config.rope_angles(t, record.long_rope, angles[thread]);
    for (size_t index = 0; index < attention.heads + attention.kv_heads; ++index) {
      back_through_rope(team.kernels(), config, attention, angles[thread], qkv[t] + index * size);
    }
    const auto back_through = [&](Vector vector, const float* x, float* gradient, size_t count) {
      const std::vector<float>& weight = model.layers[record.layer].vectors[vector];
      for (size_t first = 0; !weight.empty() && first < count; first += weight.size()) {
        back_through_norm({weight.data(), nullptr, weight.size(), config.norm_epsilon}, x + first, gradient + first);
      }
    };
    const float* given_keys = record.projected[t] + attention.queries();
    back_through(Vector::query_norm, record.projected[t], qkv[t], attention.queries());
    back_through(Vector::key_norm, given_keys, keys, attention.keys());
    back_through(Vector::value_norm, given_keys + (attention.values_from_keys ? 0 : attention.keys()), values,
                 attention.keys());
    if (attention.values_from_keys) team.kernels().add_scaled(keys, values, 1, attention.keys());
  });
}

}  // namespace hotrow
