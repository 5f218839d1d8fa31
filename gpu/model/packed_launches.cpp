// The Launcher's products with packed weights.
#include <algorithm>
#include <bit>

#include "gpu/kernels/device.h"
#include "gpu/model/launcher.h"
#include "runtime/weights/codes.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {
namespace {

// Without tensor cores, reading the rows again for each of so many tokens beats a GEMM whose tile is nearly empty.
constexpr size_t most_gathered_tokens = 4;
// What a block's start and end cost, in the rows that it could sum meanwhile.
constexpr size_t block_overhead_rows = 256;
// About what DRAM delivers between two gathers, and well within the L2 cache of the cards that prefetch.
constexpr size_t prefetch_bytes = 12 * MiB;

uint32_t prefetch_rows(const ProductSpec& product) {
  return product.routed ? 0 : static_cast<uint32_t>(prefetch_bytes / (output_stride(product) / 2));
}

// The number of parts that ends soonest, if each has `blocks` blocks and the card runs `wave` at a time.
size_t fastest_parts(size_t rows, size_t blocks, size_t wave, size_t least, size_t most) {
  const auto time = [&](size_t parts) {
    return divide_up(blocks * parts, wave) * (rows / parts + block_overhead_rows);
  };
  size_t best = least;
  for (size_t parts = least + 1; parts <= most; ++parts) best = time(parts) < time(best) ? parts : best;
  return best;
}

struct FinishShape {
  size_t columns;
  size_t teams;
  size_t threads;
};

// In a short batch, many narrow blocks end soonest. In a long one, wide blocks read whole lines of memory.
FinishShape finish_shape(size_t chunks, size_t chunk, size_t uses, size_t rows, bool is_short) {
  size_t columns = is_short ? 8 : std::clamp<size_t>(std::bit_floor(block_threads / chunks), 8, chunk);
  // A length with a large odd factor has many small chunks, and each output is a sum over them all. Then a few blocks
  // would leave most of the card idle.
  while (columns > 1 && chunks * columns > block_threads && rows * chunk / columns < energy_parts) columns /= 2;
  // Only the outputs of a very wide product are cut finer, and that writes no energy, which has room for 64 blocks.
  while (finish_shared_bytes(chunks, columns, 1) > max_dynamic_shared) columns /= 2;
  const size_t team = std::min<size_t>(round_up(chunks * columns, warp_lanes), block_threads);
  const size_t teams = std::min(uses, block_threads / team);
  return {columns, teams, teams * team};
}

}  // namespace

Launcher::Summing Launcher::summing_of(const ProductSpec& product) const {
  if (is_tiled(product)) return Summing::tiles;
  // Unless the batch is streamed, a prompt's kernel follows from the model alone, so that it rounds alike in any batch.
  const size_t tokens = streams_ ? tokens_ : CacheLayout::usual_max_batch / 2;
  const bool fills_tiles = !is_short() && tokens * product.uses_per_token >= gemm_uses / 2 * product.matrices;
  const Summing by_matrix = kernels_.sum_for_8_uses.has_mma() && !fills_tiles ? Summing::shared_sum : Summing::gemm;
  if (is_streamed_expert(product)) return by_matrix;
  if (tokens_ == 1 || shares_few_rows(tokens_ * product.uses_per_token, product.matrices)) return Summing::gather;
  return by_matrix == Summing::gemm && tokens_ <= most_gathered_tokens ? Summing::gather : by_matrix;
}

uint32_t Launcher::chunk_of(const ProductSpec& product) const {
  const Summing summing = summing_of(product);
  const size_t strip = summing == Summing::gather       ? gather_strip
                       : summing == Summing::shared_sum ? shared_strip
                                                        : codes::tile;
  return narrow(std::min(model_.packed(product).rotation.block, strip));
}

PartialSums Launcher::sums_of(const ProductSpec& product) const {
  const Summing summing = summing_of(product);
  if (!is_short() || summing > Summing::shared_sum) return {.values = values_of(product), .parts = 1};
  const size_t length = output_stride(product), uses = tokens_ * product.uses_per_token, rows = product.inputs;
  const size_t parts = summing == Summing::gather
                           ? fastest_parts(rows, divide_up(length, gather_strip) * uses, multiprocessors_,
                                           divide_up(rows, gather_rows), most_parts(product, tokens_))
                           : fastest_parts(rows, divide_up(length, shared_strip) * product.matrices,
                                           (tokens_ <= 8 ? 3 : 2) * multiprocessors_, 1, most_parts(product, tokens_));
  return {.values = work_.partial_sums, .parts = narrow(parts), .part_stride = narrow(uses * length)};
}

void Launcher::sum_packed(const ProductSpec& product) {
  if (summing_of(product) == Summing::gather) return gather(product);
  gemm(product);
}

void Launcher::gather(const ProductSpec& product) {
  const Uses uses = uses_of(product);
  const PartialSums sums = sums_of(product);
  const Extent grid(divide_up(uses.length, gather_strip), sums.parts, tokens_ * uses.per_token);
  stream_.launch(kernels_.gather_rows_int8, {grid, gather_threads, 0, true},
                 {.uses = uses,
                  .input = input_of(product),
                  .selection = selection_of(product),
                  .chunk = chunk_of(product),
                  .awaits_router = static_cast<uint32_t>(product.routed && product.from == Port::residual),
                  .prefetch_rows = prefetch_rows(product),
                  .sums = sums});
}

void Launcher::gemm(const ProductSpec& product) {
  const Uses uses = uses_of(product);
  const bool plain = summing_of(product) == Summing::gemm;
  // With tensor cores a short batch keeps the planes apart, and a prompt's tokens must come out alike in a long one.
  const bool may_merge = plain && (streams_ || !kernels_.sum_for_8_uses.has_mma());
  const bool merge = may_merge && reading_ == Reading::every_row && model_.packing->prefill_merges_planes;
  const Coefficients coefficients{work_.coefficients, coefficient_groups(product.inputs), static_cast<uint32_t>(merge)};
  const size_t all_uses = tokens_ * uses.per_token;
  stream_.launch(kernels_.quantize_coefficients,
                 {{divide_up(coefficients.count * coefficient_rows, block_threads), all_uses}, block_threads, 0, true},
                 {uses, input_of(product), selection_of(product), coefficients});
  const size_t usual_uses = divide_up(all_uses, product.matrices);
  // A popular expert has several times the usual uses.
  const size_t shares = is_short() ? 1 : divide_up(std::min<size_t>(tokens_, 2 * usual_uses), 16);
  const bool streamed = is_streamed_expert(product);
  for_each_run(streamed, product.matrices, [&](uint32_t first, uint32_t count) {
    GemmArgs args{.uses = uses,
                  .coefficients = coefficients,
                  .counts = product.routed ? work_.expert_counts + first : nullptr,
                  .lists = work_.expert_lists + size_t{first} * tokens_,
                  .tokens = tokens_,
                  .chunk = chunk_of(product),
                  .prefetch_rows = is_short() ? prefetch_rows(product) : 0,
                  .sums = sums_of(product)};
    args.uses.matrices += first;
    if (plain) {
      const Extent grid(divide_up(uses.length, codes::tile), divide_up(tokens_, gemm_uses), count);
      return stream_.launch(kernels_.gemm_int8, {grid, block_threads}, args);
    }
    const Extent grid(divide_up(uses.length, shared_strip), args.sums.parts * shares, count);
    stream_.launch(usual_uses <= 8 ? kernels_.sum_for_8_uses : kernels_.sum_for_16_uses,
                   {grid, shared_threads, 0, !streamed}, args);
  });
}

void Launcher::finish_packed(const ProductSpec& product, bool with_host_sums) {
  const Uses uses = weighted_uses_of(product);
  const uint32_t chunk = chunk_of(product), chunks = uses.length / chunk;
  // A norm on the way needs the whole row, which no block here has.
  const bool residual = product.to == Port::residual && branch_of(product).is_plain();
  const size_t rows = residual ? tokens_ : tokens_ * uses.per_token;
  const FinishShape shape = finish_shape(chunks, chunk, residual ? uses.per_token : 1, rows, is_short());
  const Extent grid(chunk / shape.columns, rows);
  const uint32_t blocks = narrow(model_.packed(product).rotation.blocks);
  const bool overlap = summing_of(product) <= Summing::shared_sum;
  stream_.launch(kernels_.finish_product,
                 {grid, shape.threads, finish_shared_bytes(chunks, shape.columns, shape.teams), overlap},
                 {.uses = uses,
                  .input = input_of(product),
                  .sums = sums_of(product),
                  .skips_absent = static_cast<uint32_t>(product.routed),
                  .values = values_of(product),
                  .host_sums = with_host_sums ? host_sums_of(product) : nullptr,
                  .mixer_cycle = weights_.product(product).rotation + (blocks > 1 ? blocks : 0),  // the second row
                  .blocks = blocks,
                  .chunk = chunk,
                  .columns = narrow(shape.columns),
                  .teams = narrow(shape.teams),
                  .residual = residual ? work_.residual : nullptr,
                  .residual_scale = config_.residual_scale,
                  .energy = energy_after(product),
                  .layer_norm = static_cast<uint32_t>(config_.architecture->layer_norm),
                  .bytes_read = &work_.counters->layers});
}

void Launcher::predict_packed(const Input& input, size_t count) {
  const auto& head = std::get<PackedVocabulary>(model_.head);
  HeadArgs args = weights_.packed_head();
  args.input = input;
  args.queries = work_.queries;
  args.query_floats = work_.branch;  // the layers are done with it
  args.query_count = narrow(count);
  args.block_queries = count > 1 && head_block_queries * args.length <= max_dynamic_shared ? head_block_queries : 1;
  args.query_values = work_.query_values;
  args.coarse_logits = head.has_fine_plane() ? work_.coarse_logits : mailbox_.logits;
  args.logits = mailbox_.logits;
  args.bytes_read = &work_.counters->others;
  const size_t threads = std::min<size_t>(args.length, widest_block);
  stream_.launch(kernels_.prepare_head, {count, threads, 0, true}, args);
  const uint8_t* coarse = args.codes;
  const auto pass = [&](CodeRows plane) {
    args.codes = coarse + (plane.codes - head.codes.data());
    args.code = plane.code;
    const Extent grid(divide_up(args.tokens, block_threads), divide_up(count, args.block_queries));
    stream_.launch(kernels_.head_pass_int8, {grid, block_threads, size_t{args.block_queries} * args.length, true},
                   args);
  };
  pass(head.plane(codes::coarse));
  if (head.has_fine_plane()) pass(head.plane(codes::fine));
}

}  // namespace hotrow::gpu
