#include "gpu/model/launcher.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "gpu/kernels/attention.h"
#include "gpu/kernels/device.h"
#include "gpu/kernels/router.h"
#include "gpu/kernels/transfer.h"
#include "runtime/weights/codes.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {
namespace {

// A gather fills each multiprocessor once, with blocks of at least this many rows.
constexpr size_t gather_blocks_per_multiprocessor = 3, least_gather_rows = 64;
// About what DRAM delivers between two gathers, and well within the L2 cache of the cards that prefetch.
constexpr size_t prefetch_bytes = 12 * MiB;

// What every card gives a block, less the kernels' static arrays.
constexpr size_t max_dynamic_shared = 45 * KiB;

uint32_t narrow(size_t value) { return static_cast<uint32_t>(value); }

size_t finish_shared_bytes(size_t length, size_t chunk) { return 2 * length / chunk * finish_columns * sizeof(float); }

bool adds_to_residual(Role role) { return role == Role::attention_out || role == Role::down; }

}  // namespace

std::optional<std::string> missing_kernel(const Model& model) {
  if (!model.packing) return "there are no GPU kernels for source weights, which --exact runs";
  for (const Role role : roles) {
    const Rotation& rotation = model.layers.front().packed(role, 0).rotation;
    if (finish_shared_bytes(rotation.length, std::min(rotation.block, codes::tile)) <= max_dynamic_shared) continue;
    return fmt::format("no GPU kernel rotates the {} outputs of {}", rotation.length,
                       role_names.at(static_cast<size_t>(role)));
  }
  if (padded_length(model.config.width) * sizeof(float) > max_dynamic_shared) {
    return fmt::format("no GPU kernel takes a model of width {}", model.config.width);
  }
  return std::nullopt;
}

Launcher::Launcher(const Context& context, Stream& stream, const Model& model, const Weights& weights,
                   const Workspace& work, const Mailbox& mailbox, size_t context_size)
    : kernels_(context.kernels()),
      multiprocessors_(context.facts().sm_count),
      stream_(stream),
      model_(model),
      config_(model.config),
      weights_(weights),
      work_(work),
      mailbox_(mailbox),
      context_size_(context_size) {}

void Launcher::set_batch(size_t tokens, Reading reading) {
  tokens_ = narrow(tokens);
  reading_ = reading;
}

void Launcher::set_replay(const TokenChoices* choices, const uint8_t* rows, const uint32_t* experts) {
  replay_ = choices;
  replay_rows_ = rows;
  replay_experts_ = experts;
}

Uses Launcher::uses_of(size_t layer, Role role) const {
  return {weights_.views(layer, role), config_.routes(role) ? work_.choices : nullptr,
          narrow(config_.uses_per_token(role)), narrow(padded_length(config_.outputs(role)))};
}

Input Launcher::normed(const float* weight, const float* energy) const {
  return {Input::normed, work_.residual,      narrow(padded_length(config_.width)), narrow(config_.width), 1, weight,
          energy,        config_.norm_epsilon};
}

Input Launcher::input_of(size_t layer, Role role) const {
  const uint32_t width = narrow(config_.inputs(role));
  if (role == Role::qkv) return normed(weights_.layer(layer).attention_norm, work_.layer_energy);
  if (role == Role::attention_out) return {Input::plain, work_.attended, width, width, 1};
  if (role == Role::down) {
    return {.kind = Input::gated,
            .values = work_.gate_up,
            .stride = uses_of(layer, Role::gate_up).length,
            .width = width,
            .uses_per_row = 1,
            .activation = config_.activation};
  }
  Input input = normed(weights_.layer(layer).ffn_norm, work_.ffn_energy);
  input.uses_per_row = narrow(config_.experts_used);
  return input;
}

Selection Launcher::selection_of(size_t layer, Role role) const {
  return {work_.position,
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

uint32_t Launcher::chunk_of(Role role) const {
  const size_t block = model_.layers.front().packed(role, 0).rotation.block;
  return narrow(std::min<size_t>(block, tokens_ == 1 ? gather_strip : codes::tile));
}

void Launcher::load_batch() {
  stream_.launch(kernels_.load_batch, {tokens_, tokens_ == 1 ? widest_block : block_threads},
                 {mailbox_.residual, mailbox_.angles, mailbox_.position, work_.residual, work_.angles, work_.position,
                  work_.layer_energy, narrow(padded_length(config_.width)), narrow(config_.head_size)});
}

void Launcher::publish_input(size_t layer, Role role) {
  const Uses uses = uses_of(layer, role);
  const Input input = input_of(layer, role);
  const Extent grid(divide_up(input.width, block_threads), tokens_ * uses.per_token / input.uses_per_row);
  stream_.launch(kernels_.publish_input, {grid, block_threads, 0, true},
                 {uses, input, selection_of(layer, role), tokens_, mailbox_.inputs, mailbox_.choices, mailbox_.sinks});
}

void Launcher::sum_rows(size_t layer, Role role) { tokens_ == 1 ? gather(layer, role) : gemm(layer, role); }

void Launcher::gather(size_t layer, Role role) {
  const Uses uses = uses_of(layer, role);
  const size_t rows = config_.inputs(role), strips = divide_up(uses.length, gather_strip);
  // One wave of blocks, unless there are too many rows for that.
  const size_t wave = gather_blocks_per_multiprocessor * multiprocessors_ / (strips * uses.per_token);
  const size_t parts = std::max(std::min(wave, divide_up(rows, least_gather_rows)), divide_up(rows, gather_rows));
  stream_.launch(kernels_.gather_rows_int8, {{strips, parts, uses.per_token}, block_threads, 0, true},
                 {uses, input_of(layer, role), selection_of(layer, role), chunk_of(role),
                  config_.routes(role) ? 0 : narrow(prefetch_bytes / (uses.length / 2)), work_.fixed_sums});
}

void Launcher::gemm(size_t layer, Role role) {
  const Uses uses = uses_of(layer, role);
  const bool merge = reading_ == Reading::every_row && model_.packing->prefill_merges_planes,
             routed = config_.routes(role);
  const Coefficients coefficients{work_.coefficients, coefficient_groups(config_.inputs(role)),
                                  static_cast<uint32_t>(merge)};
  stream_.launch(kernels_.quantize_coefficients,
                 {{divide_up(coefficients.count, warp_lanes), tokens_ * uses.per_token}, warp_lanes},
                 {uses, input_of(layer, role), selection_of(layer, role), coefficients});
  const Extent grid(divide_up(uses.length, codes::tile), divide_up(tokens_, gemm_uses), config_.matrices(role));
  stream_.launch(kernels_.gemm_int8, {grid, block_threads},
                 {uses, coefficients, routed ? work_.expert_counts : nullptr, work_.expert_lists, tokens_,
                  chunk_of(role), values_of(role)});
}

void Launcher::finish_product(size_t layer, Role role, bool with_host_sums) {
  const Uses uses = uses_of(layer, role);
  const uint32_t chunk = chunk_of(role);
  const bool residual = adds_to_residual(role);
  const size_t threads =
      std::clamp<size_t>(round_up(uses.length / chunk * finish_columns, warp_lanes), energy_parts, finish_threads);
  const Extent grid(chunk / finish_columns, residual ? tokens_ : tokens_ * uses.per_token);
  stream_.launch(kernels_.finish_product, {grid, threads, finish_shared_bytes(uses.length, chunk), tokens_ == 1},
                 {.uses = uses,
                  .input = input_of(layer, role),
                  .fixed_sums = tokens_ == 1 ? work_.fixed_sums : nullptr,
                  .values = values_of(role),
                  .host_sums = with_host_sums ? work_.host_sums : nullptr,
                  .mixer = weights_.mixer(role),
                  .blocks = narrow(model_.layers[layer].packed(role, 0).rotation.blocks),
                  .chunk = chunk,
                  .residual = residual ? work_.residual : nullptr,
                  .residual_scale = config_.residual_scale,
                  .energy = role == Role::down ? work_.layer_energy : work_.ffn_energy,
                  .bytes_read = &work_.counters->layers});
}

void Launcher::attend(size_t layer) {
  const uint32_t stride = Weights::cache_stride(config_);
  const AttentionArgs args{.qkv = work_.qkv,
                           .qkv_stride = uses_of(layer, Role::qkv).length,
                           .angles = work_.angles,
                           .position = work_.position,
                           .keys = weights_.layer(layer).keys,
                           .values = weights_.layer(layer).values,
                           .heads = narrow(config_.heads),
                           .kv_heads = narrow(config_.kv_heads),
                           .head_size = narrow(config_.head_size),
                           .cache_stride = stride,
                           .context = narrow(context_size_),
                           .lanes = std::bit_ceil(stride / 8),
                           .scale = config_.attention_scale,
                           .out = work_.attended,
                           .partials = work_.attention_partials,
                           .arrivals = work_.attention_arrivals};
  size_t splits = 1;
  if (tokens_ == 1) {
    splits = std::min({divide_up(2 * multiprocessors_, config_.heads), divide_up(context_size_, min_split_positions),
                       max_attention_splits});
  } else {
    stream_.launch(kernels_.append_kv, {{config_.kv_heads, tokens_}, round_up(stride, warp_lanes)}, args);
  }
  stream_.launch(kernels_.attend, {{config_.heads, tokens_, splits}, block_threads, 0, tokens_ == 1}, args);
}

void Launcher::route(size_t layer) {
  const uint32_t used = narrow(config_.experts_used);
  const RouterArgs args{input_of(layer, Role::gate_up),
                        weights_.layer(layer).router,
                        model_.layers[layer].router.type,
                        narrow(config_.experts),
                        used,
                        work_.router_logits,
                        work_.choices,
                        replay_ != nullptr ? replay_experts_ + layer * used : nullptr};
  const bool single = tokens_ == 1;
  stream_.launch(kernels_.score_experts, {{config_.experts, tokens_}, single ? block_threads : warp_lanes, 0, single},
                 args);
  const size_t threads = std::min<size_t>(round_up(config_.experts, warp_lanes), block_threads);
  stream_.launch(kernels_.choose_experts_by_rank, {tokens_, threads, 0, single}, args);
  if (single) return;
  stream_.launch(kernels_.group_uses, {config_.experts, warp_lanes},
                 {work_.choices, tokens_ * used, tokens_, work_.expert_counts, work_.expert_lists});
}

void Launcher::predict(size_t first_token, size_t count) {
  HeadArgs args = weights_.head();
  args.input = normed(weights_.final_norm(), work_.layer_energy);
  args.first_row = narrow(first_token);
  args.queries = work_.queries;
  args.query_values = work_.query_values;
  args.coarse_logits = work_.coarse_logits;
  args.logits = mailbox_.logits;
  args.bytes_read = &work_.counters->head;
  const size_t threads = std::min<size_t>(args.length, widest_block);
  stream_.launch(kernels_.prepare_head, {count, threads, args.length * sizeof(float), true}, args);
  for (const codes::Plane plane : {codes::coarse, codes::fine}) {
    args.plane = plane;
    stream_.launch(kernels_.head_pass_int8,
                   {{divide_up(args.tokens, block_threads), count}, block_threads, args.length, true}, args);
  }
}

}  // namespace hotrow::gpu
