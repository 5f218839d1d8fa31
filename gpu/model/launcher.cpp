#include "gpu/model/launcher.h"

#include <algorithm>

#include "gpu/kernels/attention.h"
#include "gpu/kernels/device.h"
#include "gpu/kernels/router.h"
#include "gpu/kernels/transfer.h"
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

void Launcher::set_batch(size_t tokens, Reading reading, bool streams, StateSchedule schedule) {
  streams_ = streams;
  activated_ = {};
  next_is_quantized_ = false;
  tokens_ = narrow(tokens);
  reading_ = reading;
  schedule_ = schedule;
}

void Launcher::set_replay(const TokenChoices* choices, const uint8_t* rows, const uint32_t* experts) {
  replay_ = choices;
  replay_rows_ = rows;
  replay_experts_ = experts;
}

Uses Launcher::uses_of(const ProductSpec& product) const {
  return {model_.packing ? weights_.packed_view(weights_.product(product).first_view) : nullptr,
          product.routed ? work_.choices : nullptr, narrow(product.uses_per_token), output_stride(product)};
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
  const BranchNorms norms = norms_of(product.branch());
  return {.weight = vectors[norms.input], .bias = vectors[norms.input_bias], .epsilon = config_.norm_epsilon};
}

Input Launcher::residual_input(const Norm& norm, const float* energy) const {
  return {.kind = norm.weight != nullptr ? Input::normed : Input::plain,
          .values = work_.residual,
          .stride = narrow(padded_length(config_.width)),
          .width = narrow(config_.width),
          .uses_per_row = 1,
          .norm = norm,
          .energy = energy};
}

Input Launcher::input_of(const ProductSpec& product) const {
  const LayerSpec& layer = config_.specs[product.layer];
  const uint32_t width = narrow(product.inputs);
  if (product.from == Port::mixer) {
    return {.kind = Input::plain, .values = work_.attended, .stride = width, .width = width, .uses_per_row = 1};
  }
  if (product.from == Port::neurons) {
    return {.kind = activated_[product.ffn] ? Input::plain : Input::activated,
            .values = work_.neuron_sums[product.ffn],
            .stride = output_stride(layer.gate_up(product.ffn)),
            .width = width,
            .uses_per_row = 1,
            .rule = config_.neuron};
  }
  Input input = residual_input(config_.norms_after ? Norm() : norm_of(product),
                               layer.sees_layer_input(product) ? work_.layer_energy : work_.ffn_energy);
  input.uses_per_row = narrow(product.uses_per_token);
  return input;
}

Selection Launcher::selection_of(const ProductSpec& product) const {
  return {.places = work_.places,
          .layer_energy = work_.layer_energy,
          .sink_norm = model_.layers[product.layer].sink_norm,
          .every_row = static_cast<uint32_t>(reading_ == Reading::every_row),
          .replay = replay_ != nullptr ? replay_rows_ + replay_->rows_at(product) : nullptr,
          .bytes_read = &work_.counters->layers};
}

float* Launcher::values_of(const ProductSpec& product) const {
  if (product.to == Port::residual) return work_.branch;
  return product.to == Port::mixer ? work_.qkv : work_.neuron_sums[product.ffn];
}

bool Launcher::reads_share_in_place(const ProductSpec& product) const {
  return size_t{tokens_} * product.uses_per_token * output_stride(product) * sizeof(float) <= 64 * KiB;
}

const float* Launcher::host_sums_of(const ProductSpec& product) const {
  return reads_share_in_place(product) ? mailbox_.sums : work_.host_sums;
}

float* Launcher::energy_after(const ProductSpec& product) const {
  return config_.specs[product.layer].ends_with(product) ? work_.layer_energy : work_.ffn_energy;
}

BranchArgs Launcher::branch_of(const ProductSpec& product) const {
  const Uses uses = weighted_uses_of(product);
  const float* output_norm = weights_.layer(product.layer).vectors[norms_of(product.branch()).output];
  return {.values = work_.branch,
          .per_token = uses.per_token,
          .choices = uses.choices,
          .branch_norm = {.weight = output_norm, .epsilon = config_.norm_epsilon},
          .residual_norm = config_.norms_after ? norm_of(product) : Norm(),
          .residual = work_.residual,
          .residual_scale = config_.residual_scale,
          .width = narrow(config_.width),
          .stride = uses.length,
          .energy = energy_after(product)};
}

void Launcher::add_branch(const BranchArgs& args) {
  const bool sliced = is_short() && !args.has_norms();
  const size_t threads =
      std::min<size_t>(round_up(args.width, warp_lanes), is_short() && !sliced ? widest_block : block_threads);
  const size_t slices = sliced ? std::min<size_t>(divide_up(args.width, threads), energy_parts) : 1;
  stream_.launch(kernels_.add_branch, {{tokens_, slices}, threads, 0, true}, args);
}

void Launcher::load_batch() {
  const size_t threads = tokens_ == 1 || config_.angle_count() > block_threads ? widest_block : block_threads;
  stream_.launch(kernels_.load_batch, {tokens_, threads},
                 {.host_residual = mailbox_.residual,
                  .host_angles = mailbox_.angles,
                  .host_places = mailbox_.places,
                  .residual = work_.residual,
                  .angles = work_.angles,
                  .places = work_.places,
                  .energy = work_.layer_energy,
                  .length = narrow(padded_length(config_.width)),
                  .angle_count = narrow(config_.angle_count()),
                  .host_runs = mailbox_.state_runs,
                  .runs = work_.state_runs,
                  .run_count = config_.is_recurrent() ? schedule_.runs : 0});
}

void Launcher::publish_input(const ProductSpec& product) {
  const Uses uses = uses_of(product);
  const Input input = input_of(product);
  const Extent grid(divide_up(input.width, block_threads), tokens_ * uses.per_token / input.uses_per_row);
  stream_.launch(kernels_.publish_input, {grid, block_threads, 0, true},
                 {uses, input, selection_of(product), tokens_, mailbox_.inputs, mailbox_.choices, mailbox_.sinks});
}

void Launcher::sum_rows(const ProductSpec& product) {
  if (product.to == Port::neurons) activated_[product.ffn] = false;
  if (is_tiled(product)) return sum_tiled(product);
  if (!model_.packing) return sum_stored(product);
  sum_packed(product);
}

void Launcher::finish_product(const ProductSpec& product, bool with_host_sums) {
  if (finishes_by_token(product)) return finish_tiled(product, with_host_sums);
  if (model_.packing) return finish_packed(product, with_host_sums);
  finish_stored(product, with_host_sums);
}

void Launcher::normalize_qk(size_t layer) {
  const LayerSpec& spec = config_.specs[layer];
  const PerVector<const float*>& vectors = weights_.layer(layer).vectors;
  const QkNormArgs args{.qkv = work_.qkv,
                        .stride = output_stride(spec.mixer_input()),
                        .queries = narrow(spec.attention().queries()),
                        .keys = narrow(spec.attention().keys()),
                        .query_run = narrow(model_.layers[layer].vectors[Vector::query_norm].size()),
                        .key_run = narrow(model_.layers[layer].vectors[Vector::key_norm].size()),
                        .query_norm = {.weight = vectors[Vector::query_norm], .epsilon = config_.norm_epsilon},
                        .key_norm = {.weight = vectors[Vector::key_norm], .epsilon = config_.norm_epsilon},
                        .limit = spec.attention().qkv_limit};
  const Extent grid(args.queries / args.query_run + args.keys / args.key_run + 1, tokens_);
  const size_t threads = std::min<size_t>(round_up(args.query_run, warp_lanes), block_threads);
  stream_.launch(kernels_.normalize_qk, {grid, threads, 0, is_short()}, args);
}

// A split changes the rounding, and a prefilled token must come out the same in any batch.
bool Launcher::is_prompt() const {
  return tokens_ > 1 && (reading_ == Reading::every_row || tokens_ > most_split_tokens);
}

size_t Launcher::attention_splits(size_t blocks) const {
  if (is_prompt()) return 1;
  return std::min<size_t>(std::max<size_t>(1, 2 * multiprocessors_ / blocks), most_partials / std::max(tokens_, 2U));
}

void Launcher::attend(size_t layer) {
  const AttentionSpec& spec = config_.specs[layer].attention();
  if (spec.qk_norm != QkNorm::none) normalize_qk(layer);
  const CacheMemory& cache = weights_.cache();
  const AttentionArgs args{.qkv = work_.qkv,
                           .qkv_stride = output_stride(config_.specs[layer].mixer_input()),
                           .tokens = tokens_,
                           .angles = work_.angles + spec.first_angle,
                           .angle_stride = narrow(config_.angle_count()),
                           .pairs = narrow(spec.rope_pairs),
                           .adjacent = static_cast<uint32_t>(config_.rope_adjacent),
                           .places = work_.places,
                           .cache = cache.pages(layer),
                           .page_tables = cache.tables(layer),
                           .table_size = narrow(cache.layout().table_size()),
                           .format = cache.layout().layers[layer].head,
                           .heads = narrow(spec.heads),
                           .kv_heads = narrow(spec.kv_heads),
                           .head_size = narrow(spec.head_size),
                           .scale = spec.scale,
                           .temperature = spec.temperature,
                           .window = narrow(spec.window),
                           .slopes = weights_.alibi_slopes(),
                           .null_logits = weights_.layer(layer).vectors[Vector::null_logits],
                           .gates = spec.has_output_gate ? work_.qkv + spec.first_gate() : nullptr,
                           .out = work_.attended,
                           .partials = work_.attention_partials,
                           .arrivals = work_.attention_arrivals};
  if (tokens_ > 1) stream_.launch(kernels_.append_kv, {{tokens_, args.kv_heads}, 2 * warp_lanes, 0, true}, args);
  const size_t rows = tokens_ * spec.heads_per_kv_head();
  if (is_prompt() && kernels_.attend_prompt.generation >= 75) {
    const Extent grid(divide_up(rows, prompt_rows), args.kv_heads, divide_up(args.head_size, prompt_slab));
    return stream_.launch(kernels_.attend_prompt, {grid, block_threads}, args);
  }
  const size_t tiles = divide_up(rows, tile_rows);
  const Extent grid(tiles, args.kv_heads, attention_splits(tiles * args.kv_heads));
  stream_.launch(kernels_.attend, {grid, block_threads, 0, true}, args);
}

void Launcher::route(size_t layer) {
  const LayerSpec& spec = config_.specs[layer];
  const Weights::LayerMemory& memory = weights_.layer(layer);
  const RouterArgs args{.input = input_of(spec.gate_up()),
                        .tokens = tokens_,
                        .weights = memory.router,
                        .logit_bias = memory.vectors[Vector::router_bias],
                        .selection_bias = memory.vectors[Vector::selection_bias],
                        .type = model_.layers[layer].router.type,
                        .rule = spec.router(),
                        .logits = work_.router_logits,
                        .choices = work_.choices,
                        .replay = replay_ != nullptr ? replay_experts_ + replay_->experts_at(layer) : nullptr,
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

void Launcher::predict(size_t first_token, size_t count) {
  Input input = residual_input(weights_.final_norm(), work_.layer_energy + first_token * energy_size);
  input.values += first_token * input.stride;
  if (model_.packing) return predict_packed(input, count);
  predict_stored(input, count);
}

}  // namespace hotrow::gpu
