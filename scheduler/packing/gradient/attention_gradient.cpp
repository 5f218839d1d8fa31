#include "scheduler/packing/gradient/attention_gradient.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace hotrow {
namespace {

struct HeadScratch {
  Rows keys;    // [head_size, tokens]
  Rows values;  // [head_size, tokens]
  Rows shares;  // [tokens, tokens] scores, then their softmax
  Rows slopes;  // [tokens, tokens] the gradient at the shares, then at the scores
};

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

void back_through_heads(const cpu::Kernels& kernels, const Model& model, const MixerRecord& record, size_t kv_head,
                        RowsView attended, RowsView qkv, const HeadScratch& scratch) {
  const AttentionSpec& attention = model.config.specs[record.layer].attention();
  const size_t size = attention.head_size, tokens = record.tokens, sharing = attention.heads / attention.kv_heads;
  const size_t key = (attention.heads + kv_head) * size, value = key + attention.kv_heads * size;
  const RowsView rotated = record.prepared, keys = scratch.keys, values = scratch.values;
  const RowsView shares = scratch.shares, slopes = scratch.slopes;
  for (size_t t = 0; t < tokens; ++t) {
    for (size_t d = 0; d < size; ++d) {
      keys[d][t] = rotated[t][key + d];
      values[d][t] = rotated[t][value + d];
    }
  }
  const auto add = [&](RowsView left, bool transposed, RowsView right, RowsView sums, size_t n, size_t k) {
    kernels.add_product({left.data, transposed ? 1 : left.stride, transposed ? left.stride : 1, right.data,
                         right.stride, sums.data, sums.stride, tokens, n, k});
  };
  for (size_t head = kv_head * sharing; head < (kv_head + 1) * sharing; ++head) {
    const size_t query = head * size;
    std::fill(shares[0], shares[tokens], 0.F);
    std::fill(slopes[0], slopes[tokens], 0.F);
    add(rotated.from_column(query), false, keys, shares, tokens, size);
    add(attended.from_column(query), false, values, slopes, tokens, size);
    for (size_t t = 0; t < tokens; ++t) back_through_softmax(model, record, head, t, shares[t], slopes[t]);
    add(shares, true, attended.from_column(query), qkv.from_column(value), size, tokens);
    add(slopes, false, rotated.from_column(key), qkv.from_column(query), size, tokens);
    add(slopes, true, rotated.from_column(query), qkv.from_column(key), size, tokens);
  }
}

// `angles` are the token's, and are overwritten.
void back_through_rope(const cpu::Kernels& kernels, const ModelConfig& config, size_t layer, float* angles,
                       float* qkv) {
  const AttentionSpec& attention = config.specs[layer].attention();
  const size_t pairs = attention.rope_pairs;
  float *cos = angles + attention.first_angle, *sin = cos + pairs;
  std::transform(sin, sin + pairs, sin, std::negate<>());
  for (size_t index = 0; index < attention.heads + attention.kv_heads; ++index) {
    float* head = qkv + index * attention.head_size;
    kernels.rope(head, cos, sin, pairs);
    if (!config.rope_adjacent) continue;
    std::array<float, max_head_size> halves;
    std::copy_n(head, 2 * pairs, halves.begin());
    for (size_t i = 0; i < pairs; ++i) {
      head[2 * i] = halves[i];
      head[2 * i + 1] = halves[pairs + i];
    }
  }
}

}  // namespace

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
  std::vector<HeadScratch> scratch;
  for (size_t thread = 0; thread < team.threads(); ++thread) {
    scratch.push_back(
        {{attention.head_size, tokens}, {attention.head_size, tokens}, {tokens, tokens}, {tokens, tokens}});
  }
  team.run(attention.kv_heads, [&](size_t kv_head, size_t thread) {
    back_through_heads(team.kernels(), model, record, kv_head, attended, qkv, scratch[thread]);
  });

  const Rows angles(team.threads(), config.angle_count());
  team.run(tokens, [&](size_t t, size_t thread) {
    config.rope_angles(t, record.long_rope, angles[thread]);
    back_through_rope(team.kernels(), config, record.layer, angles[thread], qkv[t]);
    const auto back_through = [&](Vector vector, size_t first, size_t end) {
      const std::vector<float>& weight = model.layers[record.layer].vectors[vector];
      for (; !weight.empty() && first < end; first += weight.size()) {
        back_through_norm({weight.data(), nullptr, weight.size(), config.norm_epsilon}, record.projected[t] + first,
                          qkv[t] + first);
      }
    };
    back_through(Vector::query_norm, 0, attention.queries());
    back_through(Vector::key_norm, attention.queries(), attention.queries() + attention.keys());
  });
}

}  // namespace hotrow
