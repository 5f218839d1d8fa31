// The Launcher's residual streams, and the n-grams that are added to them.
#include <algorithm>
#include <utility>

#include "gpu/kernels/device.h"
#include "gpu/model/launcher.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {

Streams Launcher::residual_streams() const {
  return {work_.streams, residual_stride(config_), narrow(config_.streams.count), narrow(config_.width)};
}

// The size of a block sets the order of its sums, and a prefilled token must come out the same in any batch.
LaunchShape Launcher::block_for_each_stream() const {
  const size_t threads =
      std::min<size_t>(round_up(config_.width, warp_lanes), is_prompt() ? block_threads : widest_block);
  return {{config_.streams.count, tokens_}, threads, 0, true};
}

void Launcher::normalize_streams(const float* weight, float* energy) {
  const StreamSpec& spec = config_.streams;
  stream_.launch(kernels_.normalize_streams, block_for_each_stream(),
                 {.streams = residual_streams(),
                  .branch = std::exchange(streams_lack_branch_, false) ? work_.residual : nullptr,
                  .branch_stride = narrow(padded_length(config_.width)),
                  .injections = work_.bottleneck + spec.rank,
                  .injection_stride = narrow(spec.rank + spec.count),
                  .norm = {.weight = weight, .epsilon = config_.norm_epsilon},
                  .normed = stream_scratch().normed,
                  .energy = energy});
}

void Launcher::settle_streams() {
  if (streams_lack_branch_) normalize_streams(nullptr, nullptr);
}

void Launcher::mix_normed_streams(Weights::StreamViews views, const StreamMatrices& matrices) {
  const StreamSpec& spec = config_.streams;
  const StreamScratch scratch = stream_scratch();
  const size_t floats = config_.residual_floats();
  multiply_joined(views.down, {matrices.down, matrices.inject}, plain_input(scratch.normed, floats, floats),
                  work_.bottleneck, spec.rank + spec.count);
  Input bottleneck = plain_input(work_.bottleneck, spec.rank + spec.count, spec.rank);
  bottleneck.kind = Input::activated;
  bottleneck.rule = {.activation = Activation::silu, .gated = false};
  multiply_joined(views.up, {matrices.up}, bottleneck, scratch.products, floats);
  stream_.launch(kernels_.mix_streams, {{divide_up(config_.width, block_threads), tokens_}, block_threads, 0, true},
                 {.normed = scratch.normed,
                  .gates = scratch.products,
                  .count = narrow(spec.count),
                  .width = narrow(config_.width),
                  .mixed = work_.mixed_streams,
                  .branch = work_.residual,
                  .stride = narrow(padded_length(config_.width))});
}

void Launcher::mix_streams(size_t layer, Branch branch) {
  const Weights::LayerMemory& memory = weights_.layer(layer);
  const bool starts_layer = branch == config_.specs[layer].products.front().branch();
  normalize_streams(memory.vectors[norms_of(branch).input], starts_layer ? work_.layer_energy : nullptr);
  mix_normed_streams(branch == Branch::ffn ? memory.ffn_streams : memory.mixer_streams,
                     model_.layers[layer].streams(branch));
  streams_lack_branch_ = true;
}

void Launcher::mix_streams_for_head() {
  normalize_streams(weights_.final_norm().weight, nullptr);
  mix_normed_streams(weights_.head_streams(), model_.head_streams());
}

void Launcher::add_ngrams(size_t layer) {
  const LayerSpec& spec = config_.specs[layer];
  const Weights::LayerMemory& memory = weights_.layer(layer);
  const NgramMatrices& matrices = model_.layers[layer].ngrams;
  const StreamScratch scratch = stream_scratch();
  const size_t features = spec.ngrams.features(), stride = config_.residual_floats() + config_.width;
  const float* given = mailbox_.ngram_features + tokens_ * earlier_ngram_features(config_, layer);
  const auto norm = [&](Vector weight) {
    return Norm{.weight = memory.vectors[weight], .epsilon = config_.norm_epsilon};
  };
  normalize_streams(memory.vectors[Vector::ngram_stream_norm], nullptr);
  multiply_joined(memory.ngram_view, {matrices.key, matrices.value}, plain_input(given, features, features),
                  scratch.products, stride);
  stream_.launch(kernels_.gate_ngrams, block_for_each_stream(),
                 {.streams = residual_streams(),
                  .normed = scratch.normed,
                  .keys_and_value = scratch.products,
                  .key_norm = norm(Vector::ngram_key_norm),
                  .gated_norm = norm(Vector::ngram_gated_norm)});
  convolve(layer, spec.ngram_convolution(),
           {.inputs = scratch.products,
            .stride = narrow(stride),
            .weights = memory.vectors[Vector::ngram_convolution],
            .activates = 1,
            .activation = {.activation = Activation::silu, .gated = false},
            .history_at = narrow(spec.state_floats()),
            .out = work_.streams,
            .out_stride = residual_stride(config_),
            .adds = 1});
}

}  // namespace hotrow::gpu
