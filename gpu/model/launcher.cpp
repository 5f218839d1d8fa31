#include "gpu/model/launcher.h"

#include <algorithm>

#include "gpu/kernels/device.h"
#include "gpu/kernels/transfer.h"
#include "runtime/base/overloaded.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {

Launcher::Launcher(const Context& context, Stream& stream, const Model& model, const Weights& weights,
                   const Workspace& work, const Mailbox& mailbox)
    : kernels_(context.kernels()),
      multiprocessors_(context.facts().sm_count),
      stream_(stream),
      model_(model),
      config_(model.config),
      weights_(weights),
      work_(work),
      mailbox_(mailbox) {}

void Launcher::set_batch(size_t tokens, Reading reading, bool streams, StateSchedule schedule,
                         PositionRange positions) {
  streams_ = streams;
  activated_ = {};
  next_is_quantized_ = false;
  tokens_ = narrow(tokens);
  reading_ = reading;
  schedule_ = schedule;
  positions_ = positions;
  streams_lack_branch_ = false;
  host_has_experts_ = false;
  streamed_experts_ = nullptr;
}

void Launcher::set_replay(const TokenChoices* choices, const uint8_t* rows, const uint32_t* experts) {
  replay_ = choices;
  replay_rows_ = rows;
  replay_experts_ = experts;
}

Uses Launcher::uses_of(const ProductSpec& product) const {
  const MatrixView* views = model_.packing ? weights_.packed_view(weights_.product(product).first_view) : nullptr;
  if (model_.packing && is_streamed_expert(product)) views = streamed_experts_->views<MatrixView>(product);
  return {views, product.routed ? work_.choices : nullptr, narrow(product.uses_per_token), output_stride(product)};
}

// For adding to the residual. A shared expert's gate, unlike a router, has no say in which rows are read.
Uses Launcher::weighted_uses_of(const ProductSpec& product) const {
  Uses uses = uses_of(product);
  const bool gated = product.from == Port::neurons && config_.specs[product.layer].ffns[product.ffn].has_output_gate;
  if (gated) uses.choices = work_.shared_choices;
  return uses;
}

Norm Launcher::norm_of(const ProductSpec& product) const {
  const PerVector<const float*>& vectors = weights_.layer(product.layer).vectors;
  return {.weight = vectors[config_.specs[product.layer].input_norm(product)],
          .bias = vectors[norms_of(product.branch()).input_bias],
          .epsilon = config_.norm_epsilon};
}

Input Launcher::plain_input(const float* values, size_t stride, size_t width) {
  return {.kind = Input::plain, .values = values, .stride = narrow(stride), .width = narrow(width), .uses_per_row = 1};
}

// The mix of streams has had its norm.
Input Launcher::residual_input(const Norm& norm, const float* energy) const {
  if (config_.streams.count > 1) return plain_input(work_.mixed_streams, padded_length(config_.width), config_.width);
  return {.kind = norm.weight != nullptr ? Input::normed : Input::plain,
          .values = work_.residual,
          .stride = narrow(padded_length(config_.width)),
          .width = narrow(config_.width),
          .uses_per_row = 1,
          .norm = norm,
          .energy = energy};
}

// With a row for each token.
Input Launcher::normed_input_of(const ProductSpec& product) const {
  const LayerSpec& layer = config_.specs[product.layer];
  return residual_input(config_.norms_after || layer.takes_embedding(product) ? Norm() : norm_of(product),
                        layer.sees_layer_input(product) ? work_.layer_energy : work_.ffn_energy);
}

// The experts' input, and later the sum of their outputs.
Input Launcher::expert_latents_of(const LayerSpec& layer) const {
  return plain_input(work_.expert_sums, output_stride(layer.down()), layer.expert_latent_size());
}

Input Launcher::input_of(const ProductSpec& product) const {
  const LayerSpec& layer = config_.specs[product.layer];
  const uint32_t width = narrow(product.inputs);
  if (product.from == Port::mixer) return plain_input(work_.attended, width, width);
  const bool takes_embedding = layer.takes_embedding(product);
  if (product.from == Port::neurons) {
    const uint32_t stride = output_stride(layer.gate_up(product.ffn));
    return {.kind = activated_[product.ffn] ? Input::plain : Input::activated,
            .values = work_.neuron_sums[product.ffn],
            .stride = stride,
            .width = width,
            .uses_per_row = 1,
            .rule = config_.neuron,
            .ups = takes_embedding ? work_.per_layer + product.layer * width : work_.neuron_sums[product.ffn] + width,
            .up_stride = takes_embedding ? narrow(config_.layers) * width : stride};
  }
  Input input = layer.in_latent_space(product) ? expert_latents_of(layer) : normed_input_of(product);
  input.uses_per_row = narrow(product.uses_per_token);
  return input;
}

Selection Launcher::selection_of(const ProductSpec& product) const {
  return {.places = work_.places,
          .layer_energy = work_.layer_energy,
          .sink_norm = model_.layers[product.layer].sink_norm,
          .every_row = static_cast<uint32_t>(reading_ == Reading::every_row),
          .replay = is_replaying() ? replay_rows_ + replay_->rows_at(product) : nullptr,
          .bytes_read = &work_.counters->layers};
}

float* Launcher::values_of(const ProductSpec& product) const {
  if (product.to == Port::residual) return work_.branch;
  return product.to == Port::mixer ? work_.qkv : work_.neuron_sums[product.ffn];
}

bool Launcher::reads_share_in_place(const ProductSpec& product) const {
  return size_t{tokens_} * output_stride(product) * sizeof(float) <= 64 * KiB;
}

const float* Launcher::host_sums_of(const ProductSpec& product) const {
  return reads_share_in_place(product) ? mailbox_.sums : work_.host_sums;
}

float* Launcher::energy_after(const ProductSpec& product) const {
  return config_.specs[product.layer].ends_with(product) ? work_.layer_energy : work_.ffn_energy;
}

BranchArgs Launcher::branch_of(const ProductSpec& product) const {
  const LayerSpec& layer = config_.specs[product.layer];
  const Uses uses = weighted_uses_of(product);
  const auto norm = [&](Vector weight) {
    return Norm{.weight = weights_.layer(product.layer).vectors[weight], .epsilon = config_.norm_epsilon};
  };
  BranchArgs args{.values = work_.branch,
                  .per_token = uses.per_token,
                  .choices = uses.choices,
                  .held = held_experts(product),
                  .branch_norm = norm(layer.output_norm(product)),
                  .residual_scale = config_.residual_scale,
                  .residual = work_.residual,
                  .residual_norm = config_.norms_after ? norm_of(product) : Norm(),
                  .width = narrow(config_.width),
                  .stride = uses.length,
                  .energy = energy_after(product)};
  if (layer.has_output_scale && layer.ends_with(product))
    args.output_scale = model_.layers[product.layer].vectors[Vector::output_scale].front();
  if (layer.has_expert_norms && product.routed) {  // the shared expert's product adds both to the residual
    args.branch_norm = norm(Vector::experts_out_norm);
    args.residual = work_.expert_sums;
    args.replaces = 1;
  } else if (layer.joins_experts(product)) {
    args.inner_norm = norm(Vector::shared_out_norm);
    args.addend = work_.expert_sums;
  } else if (layer.in_latent_space(product)) {
    args.residual = work_.expert_sums;
    args.replaces = 1;
    args.width = narrow(product.outputs);
  }
  return args;
}

void Launcher::add_branch(const BranchArgs& args) {
  const bool sliced = is_short() && args.is_plain();
  const size_t threads =
      std::min<size_t>(round_up(args.width, warp_lanes), is_short() && !sliced ? widest_block : block_threads);
  const size_t slices = sliced ? std::min<size_t>(divide_up(args.width, threads), energy_parts) : 1;
  stream_.launch(kernels_.add_branch, {{tokens_, slices}, threads, 0, args.host_sums == nullptr}, args);
}

void Launcher::load_batch() {
  const size_t threads = tokens_ == 1 || config_.angle_count() > block_threads ? widest_block : block_threads;
  stream_.launch(kernels_.load_batch, {tokens_, threads},
                 {.host_residual = mailbox_.residual,
                  .host_angles = mailbox_.angles,
                  .host_places = mailbox_.places,
                  .residual = config_.streams.count > 1 ? work_.streams : work_.residual,
                  .angles = work_.angles,
                  .places = work_.places,
                  .energy = work_.layer_energy,
                  .length = residual_stride(config_),
                  .angle_count = narrow(config_.angle_count()),
                  .host_runs = mailbox_.state_runs,
                  .runs = work_.state_runs,
                  .run_count = config_.is_recurrent() ? schedule_.runs : 0});
  if (config_.per_layer.size > 0) embed_per_layer();
}

void Launcher::publish_input(const ProductSpec& product, float* to) {
  const Uses uses = uses_of(product);
  const Input input = input_of(product);
  const Extent grid(divide_up(input.width, block_threads), tokens_ * uses.per_token / input.uses_per_row);
  stream_.launch(kernels_.publish_input, {grid, block_threads, 0, true},
                 {uses, input, selection_of(product), tokens_, to, mailbox_.choices, mailbox_.sinks});
}

void Launcher::sum_rows(const ProductSpec& product) {
  if (product.to == Port::neurons) activated_[product.ffn] = false;
  if (is_streamed_expert(product)) streamed_experts_->send_views(product);
  if (is_tiled(product)) return sum_tiled(product);
  if (!model_.packing) return sum_stored(product);
  sum_packed(product);
}

void Launcher::finish_product(const ProductSpec& product, bool with_host_sums) {
  if (finishes_by_token(product)) return finish_tiled(product, with_host_sums);
  if (model_.packing) {
    finish_packed(product, with_host_sums);
  } else {
    finish_stored(product, with_host_sums);
  }
  if (product.to != Port::residual) return;
  // A norm on the way needs the sum of all the experts, so then add_host_experts() does this.
  if (!awaits_host_experts(product) || branch_of(product).is_plain()) add_output(product, nullptr);
}

// What finishing the product has left undone.
void Launcher::add_output(const ProductSpec& product, const float* host_experts) {
  BranchArgs args = branch_of(product);
  args.host_sums = host_experts;
  if (!model_.packing || !args.is_plain()) add_branch(args);
  if (config_.specs[product.layer].in_latent_space(product)) add_latent_experts(product);
}

void Launcher::embed_per_layer() {
  const uint32_t size = narrow(config_.per_layer.size), stride = narrow(config_.layers) * size;
  multiply_side(weights_.projection_view(), model_.per_layer_projection, 1, mailbox_.embeddings, config_.width,
                work_.per_layer);
  normalize_runs({.queries = {.from = work_.per_layer,
                              .from_stride = stride,
                              .to = work_.per_layer,
                              .to_stride = stride,
                              .count = narrow(config_.layers),
                              .size = size,
                              .norm = {.weight = weights_.per_layer_norm(), .epsilon = model_.per_layer_norm_epsilon()},
                              .addend = mailbox_.table_rows}});
}

void Launcher::mix(size_t layer) {
  std::visit(Overloaded{[&](const AttentionSpec&) { attend(layer); },
                        [&](const LatentAttentionSpec&) { attend_to_latents(layer); },
                        [&](const DeltaNetSpec&) { run_delta_net(layer); }, [&](const MambaSpec&) { run_mamba(layer); },
                        [&](const ShortConvolutionSpec&) { run_short_convolution(layer); }, [](const NoMixer&) {}},
             config_.specs[layer].mixer);
}

void Launcher::predict(size_t first_token, size_t count) {
  Input input = residual_input(weights_.final_norm(), work_.layer_energy + first_token * energy_size);
  input.values += first_token * input.stride;
  if (model_.has_packed_head()) return predict_packed(input, count);
  predict_stored(input, count);
}

}  // namespace hotrow::gpu
