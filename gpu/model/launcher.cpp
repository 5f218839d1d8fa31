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

void Launcher::set_batch(size_t tokens, Reading reading, bool streams) {
  streams_ = streams;
  activated_ = next_is_quantized_ = false;
  tokens_ = narrow(tokens);
  reading_ = reading;
}

void Launcher::set_replay(const TokenChoices* choices, const uint8_t* rows, const uint32_t* experts) {
  replay_ = choices;
  replay_rows_ = rows;
  replay_experts_ = experts;
}

Uses Launcher::uses_of(size_t layer, Role role) const {
  const LayerShape& shape = config_.shapes[layer];
  return {model_.packing ? weights_.packed_view(weights_.layer(layer).first_view[role]) : nullptr,
          shape.routes(role) ? work_.choices : nullptr, narrow(shape.uses_per_token(role)), output_stride(shape, role)};
}

Norm Launcher::norm_of(size_t layer, Role role) const {
  const PerVector<const float*>& vectors = weights_.layer(layer).vectors;
  if (role >= Role::gate_up) return {vectors[Vector::ffn_norm], vectors[Vector::ffn_norm_bias], config_.norm_epsilon};
  return {vectors[Vector::attention_norm], vectors[Vector::attention_norm_bias], config_.norm_epsilon};
}

Input Launcher::residual_input(const Norm& norm, const float* energy) const {
  return {norm.weight != nullptr ? Input::normed : Input::plain,
          work_.residual,
          narrow(padded_length(config_.width)),
          narrow(config_.width),
          1,
          norm,
          energy};
}

Input Launcher::input_of(size_t layer, Role role) const {
  const LayerShape& shape = config_.shapes[layer];
  const uint32_t width = narrow(shape.inputs(role));
  if (role == Role::attention_out) return {Input::plain, work_.attended, width, width, 1};
  if (role == Role::down)
    return {activated_ ? Input::plain : Input::activated,
            work_.gate_up,
            output_stride(shape, Role::gate_up),
            width,
            1,
            {},
            nullptr,
            config_.neuron};
  const bool layer_input = role == Role::qkv || config_.parallel_branches;
  Input input = residual_input(config_.norms_after ? Norm() : norm_of(layer, role),
                               layer_input ? work_.layer_energy : work_.ffn_energy);
  input.uses_per_row = narrow(shape.uses_per_token(role));
  return input;
}

Selection Launcher::selection_of(size_t layer, Role role) const {
  return {work_.places,
          work_.layer_energy,
          model_.layers[layer].sink_norm,
          static_cast<uint32_t>(reading_ == Reading::every_row),
          replay_ != nullptr ? replay_rows_ + replay_->rows_at(layer, role) : nullptr,
          &work_.counters->layers};
}

float* Launcher::values_of(Role role) const {
  if (adds_to_residual(role)) return work_.branch;
  return role == Role::qkv ? work_.qkv : work_.gate_up;
}

float* Launcher::energy_after(Role role) const {
  const Role last = config_.parallel_branches ? Role::attention_out : Role::down;
  return role == last ? work_.layer_energy : work_.ffn_energy;
}

BranchArgs Launcher::branch_of(size_t layer, Role role) const {
  const Uses uses = uses_of(layer, role);
  const Vector branch_norm = role == Role::down ? Vector::ffn_out_norm : Vector::attention_out_norm;
  return {.values = work_.branch,
          .per_token = uses.per_token,
          .choices = uses.choices,
          .branch_norm = {weights_.layer(layer).vectors[branch_norm], nullptr, config_.norm_epsilon},
          .residual_norm = config_.norms_after ? norm_of(layer, role) : Norm(),
          .residual = work_.residual,
          .residual_scale = config_.residual_scale,
          .width = narrow(config_.width),
          .stride = uses.length,
          .energy = energy_after(role)};
}

void Launcher::add_branch(const BranchArgs& args) {
  const size_t threads =
      std::min<size_t>(round_up(args.width, warp_lanes), tokens_ == 1 ? widest_block : block_threads);
  stream_.launch(kernels_.add_branch, {tokens_, threads, 0, tokens_ == 1}, args);
}

void Launcher::load_batch() {
  const size_t threads = tokens_ == 1 || config_.angle_count() > block_threads ? widest_block : block_threads;
  stream_.launch(kernels_.load_batch, {tokens_, threads},
                 {mailbox_.residual, mailbox_.angles, mailbox_.places, work_.residual, work_.angles, work_.places,
                  work_.layer_energy, narrow(padded_length(config_.width)), narrow(config_.angle_count())});
}

void Launcher::publish_input(size_t layer, Role role) {
  const Uses uses = uses_of(layer, role);
  const Input input = input_of(layer, role);
  const Extent grid(divide_up(input.width, block_threads), tokens_ * uses.per_token / input.uses_per_row);
  stream_.launch(kernels_.publish_input, {grid, block_threads, 0, true},
                 {uses, input, selection_of(layer, role), tokens_, mailbox_.inputs, mailbox_.choices, mailbox_.sinks});
}

void Launcher::sum_rows(size_t layer, Role role) {
  if (role == Role::gate_up) activated_ = false;
  if (is_tiled(layer, role)) return sum_tiled(layer, role);
  if (!model_.packing) return sum_stored(layer, role);
  tokens_ == 1 ? gather(layer, role) : gemm(layer, role);
}

void Launcher::finish_product(size_t layer, Role role, bool with_host_sums) {
  if (finishes_by_token(layer, role)) return finish_tiled(layer, role, with_host_sums);
  model_.packing ? finish_packed(layer, role, with_host_sums) : finish_stored(layer, role, with_host_sums);
}

void Launcher::normalize_qk(size_t layer) {
  const LayerShape& shape = config_.shapes[layer];
  const PerVector<const float*>& vectors = weights_.layer(layer).vectors;
  const uint32_t query_run = narrow(config_.size(Vector::query_norm, layer)),
                 key_run = narrow(config_.size(Vector::key_norm, layer));
  const Extent grid(shape.queries / query_run + shape.keys / key_run + 1, tokens_);
  stream_.launch(kernels_.normalize_qk,
                 {grid, std::min<size_t>(round_up(query_run, warp_lanes), block_threads), 0, tokens_ == 1},
                 {work_.qkv,
                  output_stride(shape, Role::qkv),
                  narrow(shape.queries),
                  narrow(shape.keys),
                  query_run,
                  key_run,
                  {vectors[Vector::query_norm], nullptr, config_.norm_epsilon},
                  {vectors[Vector::key_norm], nullptr, config_.norm_epsilon},
                  config_.qkv_limit});
}

// A split changes the rounding, and a prefilled token must come out the same in any batch.
size_t Launcher::attention_splits(size_t blocks) const {
  if (tokens_ > 1 && (reading_ == Reading::every_row || tokens_ > most_split_tokens)) return 1;
  return std::min<size_t>(divide_up(2 * multiprocessors_, blocks), most_partials / std::max(tokens_, 2U));
}

void Launcher::attend(size_t layer) {
  if (config_.architecture->qk_norm != QkNorm::none) normalize_qk(layer);
  const LayerShape& shape = config_.shapes[layer];
  const CacheMemory& cache = weights_.cache();
  const AttentionArgs args{.qkv = work_.qkv,
                           .qkv_stride = output_stride(shape, Role::qkv),
                           .tokens = tokens_,
                           .angles = work_.angles + shape.rope * 2 * config_.rope_pairs(),
                           .angle_stride = narrow(config_.angle_count()),
                           .pairs = narrow(config_.rope_pairs()),
                           .adjacent = static_cast<uint32_t>(config_.rope_adjacent),
                           .places = work_.places,
                           .cache = cache.pages(layer),
                           .page_tables = cache.tables(layer),
                           .table_size = narrow(cache.layout().table_size()),
                           .format = cache.layout().layers[layer].head,
                           .heads = narrow(config_.heads),
                           .kv_heads = narrow(config_.kv_heads),
                           .head_size = narrow(config_.head_size),
                           .scale = shape.attention_scale,
                           .window = narrow(shape.window),
                           .slopes = weights_.alibi_slopes(),
                           .sink_logits = weights_.layer(layer).vectors[Vector::sink_logits],
                           .out = work_.attended,
                           .partials = work_.attention_partials,
                           .arrivals = work_.attention_arrivals};
  if (tokens_ > 1) stream_.launch(kernels_.append_kv, {{tokens_, args.kv_heads}, 2 * warp_lanes}, args);
  const size_t tiles = divide_up(tokens_ * args.heads / args.kv_heads, tile_rows);
  const Extent grid(tiles, args.kv_heads, attention_splits(tiles * args.kv_heads));
  stream_.launch(kernels_.attend, {grid, block_threads, 0, tokens_ == 1}, args);
}

void Launcher::route(size_t layer) {
  const uint32_t experts = narrow(config_.shapes[layer].experts), used = narrow(config_.shapes[layer].experts_used);
  const RouterArgs args{input_of(layer, Role::gate_up),
                        weights_.layer(layer).router,
                        weights_.layer(layer).vectors[Vector::router_bias],
                        model_.layers[layer].router.type,
                        experts,
                        used,
                        static_cast<uint32_t>(config_.router_renormalizes),
                        work_.router_logits,
                        work_.choices,
                        replay_ != nullptr ? replay_experts_ + replay_->experts_at(layer) : nullptr};
  const bool single = tokens_ == 1;
  stream_.launch(kernels_.score_experts, {{experts, tokens_}, single ? block_threads : warp_lanes, 0, single}, args);
  const size_t threads = std::min<size_t>(round_up(experts, warp_lanes), block_threads);
  stream_.launch(kernels_.choose_experts_by_rank, {tokens_, threads, 0, single}, args);
  if (single) return;
  stream_.launch(kernels_.group_uses, {experts, warp_lanes},
                 {work_.choices, tokens_ * used, tokens_, work_.expert_counts, work_.expert_lists});
}

void Launcher::predict(size_t first_token, size_t count) {
  Input input = residual_input(weights_.final_norm(), work_.layer_energy + first_token * energy_size);
  input.values += first_token * input.stride;
  model_.packing ? predict_packed(input, count) : predict_stored(input, count);
}

}  // namespace hotrow::gpu
