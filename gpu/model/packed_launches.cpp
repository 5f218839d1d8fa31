// The Launcher's products with packed weights.
#include <algorithm>

#include "gpu/kernels/device.h"
#include "gpu/model/launcher.h"
#include "runtime/weights/codes.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {
namespace {

// A gather fills each multiprocessor once, with blocks of at least this many rows.
constexpr size_t gather_blocks_per_multiprocessor = 3, least_gather_rows = 64;
// About what DRAM delivers between two gathers, and well within the L2 cache of the cards that prefetch.
constexpr size_t prefetch_bytes = 12 * MiB;

}  // namespace

uint32_t Launcher::chunk_of(const ProductSpec& product) const {
  const size_t block = model_.packed(product).rotation.block;
  return narrow(std::min<size_t>(block, tokens_ == 1 ? gather_strip : codes::tile));
}

void Launcher::gather(const ProductSpec& product) {
  const Uses uses = uses_of(product);
  const size_t rows = product.inputs, strips = divide_up(uses.length, gather_strip);
  // One wave of blocks, unless there are too many rows for that.
  const size_t wave = gather_blocks_per_multiprocessor * multiprocessors_ / (strips * uses.per_token);
  const size_t parts = std::max(std::min(wave, divide_up(rows, least_gather_rows)), divide_up(rows, gather_rows));
  stream_.launch(kernels_.gather_rows_int8, {{strips, parts, uses.per_token}, block_threads, 0, true},
                 {uses, input_of(product), selection_of(product), chunk_of(product),
                  uses.choices != nullptr ? 0 : narrow(prefetch_bytes / (uses.length / 2)), work_.fixed_sums});
}

void Launcher::gemm(const ProductSpec& product) {
  const Uses uses = uses_of(product);
  const bool merge = reading_ == Reading::every_row && model_.packing->prefill_merges_planes;
  const Coefficients coefficients{work_.coefficients, coefficient_groups(product.inputs), static_cast<uint32_t>(merge)};
  stream_.launch(kernels_.quantize_coefficients,
                 {{divide_up(coefficients.count, warp_lanes), tokens_ * uses.per_token}, warp_lanes},
                 {uses, input_of(product), selection_of(product), coefficients});
  const Extent grid(divide_up(uses.length, codes::tile), divide_up(tokens_, gemm_uses), product.matrices);
  stream_.launch(kernels_.gemm_int8, {grid, block_threads},
                 {uses, coefficients, product.routed ? work_.expert_counts : nullptr, work_.expert_lists, tokens_,
                  chunk_of(product), values_of(product)});
}

void Launcher::finish_packed(const ProductSpec& product, bool with_host_sums) {
  const Uses uses = weighted_uses_of(product);
  const uint32_t chunk = chunk_of(product);
  // A norm on the way needs the whole row, which no block here has.
  const bool residual =
      product.to == Port::residual && !config_.specs[product.layer].has_output_norms && !config_.norms_after;
  const size_t threads =
      std::clamp<size_t>(round_up(uses.length / chunk * finish_columns, warp_lanes), energy_parts, finish_threads);
  const Extent grid(chunk / finish_columns, residual ? tokens_ : tokens_ * uses.per_token);
  stream_.launch(kernels_.finish_product, {grid, threads, finish_shared_bytes(uses.length, chunk), tokens_ == 1},
                 {.uses = uses,
                  .input = input_of(product),
                  .fixed_sums = tokens_ == 1 ? work_.fixed_sums : nullptr,
                  .values = values_of(product),
                  .host_sums = with_host_sums ? work_.host_sums : nullptr,
                  .mixer = weights_.product(product).rotation,
                  .blocks = narrow(model_.packed(product).rotation.blocks),
                  .chunk = chunk,
                  .residual = residual ? work_.residual : nullptr,
                  .residual_scale = config_.residual_scale,
                  .energy = energy_after(product),
                  .layer_norm = static_cast<uint32_t>(config_.architecture->layer_norm),
                  .bytes_read = &work_.counters->layers});
  if (product.to == Port::residual && !residual) add_branch(branch_of(product));
}

void Launcher::predict_packed(const Input& input, size_t count) {
  HeadArgs args = weights_.packed_head();
  args.input = input;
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
