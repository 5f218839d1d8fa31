#include "cpu/latent_attention.h"

#include <algorithm>

namespace hotrow::cpu {
namespace {

size_t latent_heads(const LayerSpec& layer) { return layer.has_latents() ? layer.attention().heads : 0; }
size_t full_query_floats(const LayerSpec& layer) { return layer.latent_attention().queries(); }
size_t latent_mix_floats(const LayerSpec& layer) { return latent_heads(layer) * layer.attention().latent_size; }

size_t latent_qkv_floats(const LayerSpec& layer) {
  return layer.latent_attention().cached.first_latent_query() + latent_mix_floats(layer);
}

ProductLimits latent_limits(const ModelConfig& config, size_t tokens) {
  const size_t heads = config.max_over_layers(latent_heads);
  const auto inputs = [](const LayerSpec& layer) {
    const LatentAttentionSpec& spec = layer.latent_attention();
    return std::max({spec.query_rank, spec.key_size, spec.cached.latent_size});
  };
  return {.inputs = config.max_over_layers(inputs), .products = heads, .tokens = tokens, .uses_per_token = heads};
}

std::vector<Matrix> split_into_heads(const DenseMatrix& weights, size_t heads) {
  std::vector<Matrix> matrices;
  for (size_t head = 0; weights.data != nullptr && head < heads; ++head) {
    matrices.emplace_back(SourceMatrix{{{.weights = head_range(weights, head, heads)}}});
  }
  return matrices;
}

}  // namespace

LatentAttention::LatentAttention(Team& team, const Model& model, CachedAttention& attention, size_t max_batch)
    : team_(team),
      model_(model),
      attention_(attention),
      layers_(model.config.layers),
      stored_(team, latent_limits(model.config, max_batch), model.exact),
      queries_(max_batch, model.config.max_over_layers(full_query_floats)),
      qkv_(max_batch, model.config.max_over_layers(latent_qkv_floats)),
      mixes_(max_batch, model.config.max_over_layers(latent_mix_floats)),
      products_(model.config.max_over_layers(latent_heads)),
      uses_(products_.size() * max_batch) {
  for (const LayerSpec& layer : model.config.specs) {
    if (!layer.has_latents()) continue;
    const LatentMatrices& matrices = model.layers[layer.index].latent;
    layers_[layer.index] = {.query_up = split_into_heads(matrices.query_up, 1),
                            .key_up = split_into_heads(matrices.key_up, latent_heads(layer)),
                            .value_up = split_into_heads(matrices.value_up, latent_heads(layer))};
  }
}

size_t LatentAttention::floats_per_token(const ModelConfig& config) {
  return config.max_over_layers(full_query_floats) + config.max_over_layers(latent_qkv_floats) +
         config.max_over_layers(latent_mix_floats);
}

void LatentAttention::normalize(size_t layer, float* inputs) const {
  const LatentAttentionSpec& spec = model_.config.specs[layer].latent_attention();
  const auto apply = [&](Vector vector, float* values) {
    const std::vector<float>& weight = model_.layers[layer].vectors[vector];
    team_.kernels().normalize(values, {weight.data(), nullptr, weight.size(), spec.norm_epsilon}, values);
  };
  if (spec.query_rank > 0) apply(Vector::query_rank_norm, inputs);
  apply(Vector::latent_norm, inputs + spec.first_latent());
}

uint64_t LatentAttention::multiply(std::span<const Matrix> heads, Columns from, Columns to) {
  for (size_t head = 0; head < heads.size(); ++head) {
    const std::span<MatrixUse> uses = std::span(uses_).subspan(head * tokens_, tokens_);
    for (size_t token = 0; token < tokens_; ++token) {
      uses[token] = {from.rows[token] + head * from.step, to.rows[token] + head * to.step};
    }
    products_[head] = {&heads[head], uses};
  }
  return stored_.multiply(std::span(products_).first(heads.size()), always_gemm_);
}

uint64_t LatentAttention::attend(size_t layer, size_t tokens, bool always_gemm, RowsView inputs, RowsView out) {
  const LatentAttentionSpec& spec = model_.config.specs[layer].latent_attention();
  const AttentionSpec& cached = spec.cached;
  const Heads& heads = layers_[layer];
  const size_t rope_size = cached.head_size, latent_size = cached.latent_size;
  tokens_ = tokens;
  always_gemm_ = always_gemm;

  team_.run(tokens, [&](size_t token, size_t /*thread*/) { normalize(layer, inputs[token]); });
  uint64_t bytes = spec.query_rank > 0 ? multiply(heads.query_up, {inputs, 0}, {queries_, 0}) : 0;
  const RowsView queries = spec.query_rank > 0 ? queries_ : inputs, qkv = qkv_;
  bytes +=
      multiply(heads.key_up, {queries, spec.query_size()}, {qkv.from_column(cached.first_latent_query()), latent_size});
  team_.run(tokens, [&](size_t token, size_t /*thread*/) {
    float* next = qkv[token];
    for (size_t head = 0; head < cached.heads; ++head) {
      next = std::copy_n(queries[token] + head * spec.query_size() + spec.key_size, rope_size, next);
    }
    next = std::copy_n(inputs[token] + spec.first_rope_key(), rope_size, next);
    std::copy_n(inputs[token] + spec.first_latent(), latent_size, next);
  });
  bytes += attention_.attend(layer, qkv, mixes_);
  return bytes + multiply(heads.value_up, {mixes_, latent_size}, {out, spec.value_size});
}

}  // namespace hotrow::cpu
