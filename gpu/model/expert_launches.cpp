// The Launcher's router, and what it does about the experts that the card lacks.
#include <algorithm>

#include "gpu/kernels/device.h"
#include "gpu/kernels/router.h"
#include "gpu/model/launcher.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {

void Launcher::route(size_t layer) {
  has_expert_counts_ = false;
  streamed_experts_ = nullptr;
  const LayerSpec& spec = config_.specs[layer];
  const Weights::LayerMemory& memory = weights_.layer(layer);
  Input input = normed_input_of(spec.gate_up());
  if (spec.expert_latent_size() > 0) {
    multiply_joined(memory.expert_down_view, {model_.layers[layer].expert_latents.down}, input, work_.expert_sums,
                    expert_latents_of(spec).stride);
  }
  if (spec.has_expert_norms) input.norm.weight = memory.vectors[Vector::router_norm];
  const float nudge = weights_.placement().nudge_in(spec, reading_);
  const RouterArgs args{
      .input = input,
      .tokens = tokens_,
      .weights = memory.router,
      .logit_bias = memory.vectors[Vector::router_bias],
      .selection_bias = memory.vectors[Vector::selection_bias],
      .expert_scales = memory.vectors[Vector::expert_scale],
      .experts = nudge > 0 ? weights_.packed_view(weights_.product(spec.gate_up()).first_view) : nullptr,
      .nudge = nudge,
      .type = model_.layers[layer].router.type,
      .rule = spec.router(),
      .logits = work_.router_logits,
      .choices = work_.choices,
      .replay = is_replaying() ? replay_experts_ + replay_->experts_at(layer) : nullptr,
      .shared_gate = memory.vectors[Vector::shared_gate],
      .shared_choices = work_.shared_choices};
  const uint32_t experts = args.rule.experts, used = args.rule.used;
  const size_t scores = experts + (args.shared_gate != nullptr ? 1 : 0);
  if (is_prompt()) {
    const Extent grid(divide_up(scores, router_rows), divide_up(tokens_, block_threads / warp_lanes));
    stream_.launch(kernels_.score_experts_for_prompt, {grid, block_threads}, args);
  } else {
    stream_.launch(kernels_.score_experts, {{scores, tokens_}, block_threads, 0, true}, args);
  }
  const size_t threads = std::min<size_t>(round_up(experts, warp_lanes), block_threads);
  stream_.launch(kernels_.choose_experts_by_rank, {tokens_, threads, 0, true}, args);
  if (tokens_ == 1) return;
  stream_.launch(kernels_.group_uses, {experts, is_short() ? warp_lanes : block_threads, 0, true},
                 {work_.choices, tokens_ * used, tokens_, work_.expert_counts, work_.expert_lists});
}

std::span<const uint32_t> Launcher::await_expert_counts(size_t layer) {
  const std::span counts(expert_counts_, config_.specs[layer].router().experts);
  if (has_expert_counts_) return counts;
  stream_.copy_to_host(counts.data(), work_.expert_counts, counts.size_bytes());
  stream_.synchronize();
  has_expert_counts_ = true;
  return counts;
}

const StoredView* Launcher::stored_views_of(const ProductSpec& product) const {
  if (is_streamed_expert(product)) return streamed_experts_->views<StoredView>(product);
  return weights_.stored_view(weights_.product(product).first_view);
}

HeldExperts Launcher::held_experts(const ProductSpec& product) const {
  if (!product.routed || !host_has_experts_) return {};
  if (model_.packing) return {uses_of(product).matrices->rows, sizeof(MatrixView) / sizeof(uint32_t)};
  return {&stored_views_of(product)->outputs, sizeof(StoredView) / sizeof(uint32_t)};
}

void Launcher::for_each_run(bool streamed, size_t matrices, FunctionRef<void(uint32_t, uint32_t)> launch) {
  if (streamed) return streamed_experts_->send_rows(launch);
  launch(0, narrow(matrices));
}

void Launcher::publish_experts(size_t layer) {
  publish_input(config_.specs[layer].gate_up(), mailbox_.expert_inputs);
  host_has_experts_ = true;
}

// Where outputs simply add up, the card first does all of the shared expert. A tiled product prepares the next one's
// input, so nothing can be added after it.
bool Launcher::awaits_host_experts(const ProductSpec& product) const {
  if (!host_has_experts_ || product.from != Port::neurons) return false;
  const LayerSpec& spec = config_.specs[product.layer];
  if (!product.routed || spec.ffns.size() == 1) return true;
  const ProductSpec& shared = spec.down(1);
  return spec.takes_embedding(shared) || is_tiled(shared) || !branch_of(product).is_plain() ||
         !branch_of(shared).is_plain();
}

void Launcher::add_host_experts(const ProductSpec& product) {
  const bool in_place = reads_share_in_place(config_.specs[product.layer].down());
  const float* sums = in_place ? mailbox_.expert_sums : work_.host_sums;
  if (BranchArgs args = branch_of(product); args.is_plain()) {
    args.per_token = 0;
    args.host_sums = sums;
    add_branch(args);
  } else {
    add_output(product, sums);
  }
  host_has_experts_ = false;
}

void Launcher::add_latent_experts(const ProductSpec& down) {
  const uint32_t stride = narrow(padded_length(config_.width));
  multiply_joined(weights_.layer(down.layer).expert_up_view, {model_.layers[down.layer].expert_latents.up},
                  expert_latents_of(config_.specs[down.layer]), work_.branch, stride);
  add_branch({.values = work_.branch,
              .per_token = 1,
              .residual = work_.residual,
              .width = narrow(config_.width),
              .stride = stride,
              .energy = energy_after(down)});
}

}  // namespace hotrow::gpu
