#include "cpu/ngram_features.h"

#include <algorithm>
#include <cmath>

#include "cpu/stream_mixer.h"

namespace hotrow::cpu {
namespace {

size_t most_features(const ModelConfig& config) {
  return config.max_over_layers([](const LayerSpec& layer) { return layer.ngrams.features(); });
}

std::vector<StateShape> ngram_histories(const ModelConfig& config) {
  std::vector<StateShape> shapes(config.specs.size());
  for (const LayerSpec& layer : config.specs) {
    shapes[layer.index] = {layer.ngram_convolution().history_floats(), layer.ngram_convolution(),
                           Vector::ngram_convolution};
  }
  return shapes;
}

}  // namespace

NgramFeatures::NgramFeatures(Team& team, const Model& model, const KvCache& cache, size_t max_batch)
    : team_(team),
      model_(model),
      cache_(cache),
      stored_(team, {.inputs = most_features(model.config), .products = 1, .tokens = max_batch, .uses_per_token = 1},
              model.exact),
      histories_(team.kernels(), model, cache, ngram_histories(model.config)) {
  const ModelConfig& config = model.config;
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    if (config.specs[layer].has_ngrams()) layers_.push_back(layer);
    for (const NgramTable::Shard& shard : model.layers[layer].ngram_table.shards) {
      expect_scattered_reads({shard.rows.data, bytes_in(shard.rows)});
    }
  }
  if (layers_.empty()) return;
  features_ = Rows(max_batch, most_features(config));
  values_ = Rows(max_batch, config.width);
  keys_ = Rows(max_batch, config.residual_floats());
  normed_ = Rows(max_batch, config.residual_floats());
  uses_.resize(max_batch);
}

size_t NgramFeatures::floats_per_token(const ModelConfig& config) {
  const size_t features = most_features(config);
  return features > 0 ? features + config.width + 2 * config.residual_floats() : 0;
}

DenseMatrix NgramFeatures::row_of(size_t layer, size_t token, size_t head) const {
  const Place place = batch_.place(token);
  const std::span<const Token> so_far = cache_.sequence(place.sequence).tokens().first(place.position + 1);
  return model_.layers[layer].ngram_table.row(model_.config.specs[layer].ngrams, so_far, head);
}

void NgramFeatures::start_batch(const Batch& batch) {
  batch_ = batch;
  for (const size_t layer : layers_) {
    team_.run(batch.tokens.size(), [&](size_t token, size_t /*thread*/) {
      for (size_t head = 0; head < model_.config.specs[layer].ngrams.heads(); ++head) {
        const DenseMatrix row = row_of(layer, token, head);
        request_pages({row.data, row.row_bytes()});
      }
    });
  }
}

void NgramFeatures::look_up(size_t layer, RowsView features) const {
  const NgramSpec& spec = model_.config.specs[layer].ngrams;
  team_.run(batch_.tokens.size(), [&](size_t token, size_t /*thread*/) {
    for (size_t head = 0; head < spec.heads(); ++head) {
      read_weights(row_of(layer, token, head), 0, 0, spec.row_size, features[token] + head * spec.row_size);
    }
  });
}

// Adds the gated values to the streams, and leaves their norm in the place of the keys.
void NgramFeatures::gate(size_t layer, size_t token, float* streams) const {
  const Kernels& kernels = team_.kernels();
  const ModelConfig& config = model_.config;
  const auto& vectors = model_.layers[layer].vectors;
  float *keys = keys_[token], *normed = normed_[token];
  normalize_streams(kernels, config, vectors[Vector::ngram_key_norm], keys, keys);
  normalize_streams(kernels, config, vectors[Vector::ngram_stream_norm], streams, normed);
  for (size_t first = 0; first < config.residual_floats(); first += config.width) {
    float match = 0;
#pragma omp simd reduction(+ : match)
    for (size_t i = first; i < first + config.width; ++i) match += keys[i] * normed[i];
    std::fill_n(keys + first, config.width, 0.F);
    kernels.add_scaled(keys + first, values_[token], NgramSpec::gate(match, config.width), config.width);
  }
  kernels.add_scaled(streams, keys, 1, config.residual_floats());
  normalize_streams(kernels, config, vectors[Vector::ngram_gated_norm], keys, keys);
}

uint64_t NgramFeatures::add(size_t layer, RowsView streams) {
  const Kernels& kernels = team_.kernels();
  const size_t tokens = batch_.tokens.size(), channels = model_.config.residual_floats();
  const auto multiply = [&](const DenseMatrix& weights, RowsView out) {
    for (size_t token = 0; token < tokens; ++token) uses_[token] = {features_[token], out[token]};
    return stored_.multiply(weights, std::span(uses_).first(tokens));
  };
  look_up(layer, features_);
  const NgramMatrices& matrices = model_.layers[layer].ngrams;
  uint64_t bytes = multiply(matrices.key, keys_);
  bytes += multiply(matrices.value, values_);
  team_.run(tokens, [&](size_t token, size_t /*thread*/) { gate(layer, token, streams[token]); });
  team_.run(divide_up(channels, Convolution::max_channels), [&](size_t block, size_t /*thread*/) {
    const size_t first = block * Convolution::max_channels,
                 count = std::min(Convolution::max_channels, channels - first);
    histories_.convolve(layer, first, count, keys_);
    for (size_t token = 0; token < tokens; ++token) {
      kernels.activate({.activation = Activation::silu, .gated = false}, keys_[token] + first, nullptr, count);
      kernels.add_scaled(streams[token] + first, keys_[token] + first, 1, count);
    }
  });
  return bytes;
}

}  // namespace hotrow::cpu
