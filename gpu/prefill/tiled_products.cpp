#include "gpu/prefill/tiled_products.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "gpu/driver/error.h"
#include "gpu/kernels/device.h"
#include "gpu/prefill/joined_parts.h"
#include "predictor/placement/placement.h"
#include "runtime/weights/codes.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {
namespace {

uint32_t narrow(size_t value) { return static_cast<uint32_t>(value); }
uint32_t padded_inputs(size_t inputs) { return narrow(round_up(std::max<size_t>(inputs, 1), tile_inputs)); }

size_t row_bytes_of(const Matrix& matrix) {
  const auto* packed = std::get_if<PackedMatrix>(&matrix);
  return packed != nullptr ? packed->codes.size() : std::get<SourceMatrix>(matrix).bytes();
}

// With room to align each part, and for reading a word past the last.
size_t streamed_tile_bytes(const TiledProducts::Limits& limits, const PrefillPath& path) {
  if (!path.streams()) return 0;
  auto bytes = static_cast<size_t>(limits.stored_bytes_per_weight * static_cast<double>(path.tile_weights));
  if (!path.tiles_experts_of(limits.least_expert_weights)) bytes = std::max(bytes, limits.expert_bytes);
  return round_up(bytes, Arena::alignment) + (max_parts + 1) * Arena::alignment;
}

}  // namespace

TiledProducts::Limits TiledProducts::limits_for(const Model& model, size_t tokens) {
  Limits limits{.tokens = tokens, .stored_bytes_per_weight = model.packing ? 1.0 : 0.0};
  for (const LayerSpec& layer : model.config.specs) {
    for (const ProductSpec& product : layer.products) {
      limits.inputs = std::max(limits.inputs, product.inputs);
      limits.length = std::max(limits.length, padded_length(product.outputs));
      if (product.routed) {
        limits.expert_length = std::max(limits.expert_length, padded_length(product.outputs));
        limits.most_expert_weights = std::max(limits.most_expert_weights, layer.down().weights());
        limits.experts = std::max(limits.experts, product.matrices);
        limits.least_expert_weights = std::min(limits.least_expert_weights, layer.down().weights());
      }
      for (const Matrix& matrix : model.matrices(product)) {
        if (product.routed) limits.expert_bytes = std::max(limits.expert_bytes, row_bytes_of(matrix));
        if (model.packing) continue;
        for (const SourceMatrix::Part& part : std::get<SourceMatrix>(matrix).parts) {
          const BlockFormat format = format_of(part.weights.type);
          limits.stored_bytes_per_weight =
              std::max(limits.stored_bytes_per_weight, static_cast<double>(format.bytes) / format.weights);
        }
      }
    }
  }
  return limits;
}

size_t TiledProducts::least_tile_weights(const Limits& limits) { return codes::tile * padded_inputs(limits.inputs); }

TiledProducts::Memory::Memory(Arena& arena, const Limits& limits, const PrefillPath& path) {
  arena.take(streamed, 2 * streamed_tile_bytes(limits, path));
  arena.take(expert_views, path.streams() ? 2 * limits.experts : 0);
  if (!path.kernel) return;
  arena.take(weights, path.tile_weights * size_of(path.kernel->number));
  arena.take(tokens, limits.tokens * padded_inputs(limits.inputs) * size_of(path.kernel->number));
  arena.take(token_scales, limits.tokens);
  arena.take(output_scales, limits.length);
  arena.take(bias, limits.length);
  arena.take(expert_sums, path.tiles_experts_of(limits.most_expert_weights) ? limits.tokens * limits.expert_length : 0);
  arena.take(library_workspace, path.library_workspace);
}

uint64_t TiledProducts::device_bytes(const Limits& limits, const PrefillPath& path) {
  Arena arena;
  const Memory measured(arena, limits, path);
  return arena.used();
}

uint64_t TiledProducts::pinned_bytes(const Limits& limits, const PrefillPath& path) {
  return 2 * streamed_tile_bytes(limits, path);
}

TiledProducts::TiledProducts(Context& context, Stream& stream, PrefillPath& path, const Limits& limits,
                             Streamer::Parallel parallel)
    : context_(context),
      stream_(stream),
      path_(path),
      buffer_(context, device_bytes(limits, path), "the tiles of long prompts"),
      memory_(laid_over<Memory>(buffer_.device(), limits, path)) {
  if (path.streams())
    streamer_.emplace(context, memory_.streamed, streamed_tile_bytes(limits, path), std::move(parallel));
}

uint32_t TiledProducts::inputs_of(const TiledProduct& product) const {
  if (product.packed == nullptr) return product.input.width;
  return product.streams ? RowSplit::all_of(*product.matrix).coarse
                         : std::max(product.packed->rows[0], product.packed->rows[1]);
}

uint32_t TiledProducts::outputs_of(const TiledProduct& product) const {
  if (product.packed != nullptr) return product.stride;
  return product.streams ? RowSplit::all_of(*product.matrix).coarse : product.stored->outputs;
}

// Equal tiles, but for rounding.
uint32_t TiledProducts::tile_outputs(const TiledProduct& product) const {
  const size_t most = path_.tile_weights / padded_inputs(inputs_of(product)) / codes::tile * codes::tile;
  const size_t outputs = std::max<size_t>(1, padded_length(outputs_of(product)));
  return narrow(std::min(outputs, round_up(divide_up(outputs, divide_up(outputs, most)), codes::tile)));
}

bool TiledProducts::scales_outputs(const TiledProduct& product) const {
  return product.stored != nullptr && path_.kernel->number < Number::fp16;
}

TokenArgs TiledProducts::token_args(const TiledProduct& product) const {
  const Number number = path_.kernel->number;
  TokenArgs args{.input = product.input,
                 .list = product.list,
                 .rows = inputs_of(product),
                 .gain = number == Number::int8 ? 1.F / run_inputs : 1,
                 .out = {memory_.tokens, number == Number::bf16 ? nullptr : memory_.token_scales,
                         padded_inputs(inputs_of(product)), number}};
  if (product.packed == nullptr) return args;
  args.row_input = product.packed->row_input;
  args.row_mean = product.packed->row_mean;
  args.row_scale = product.packed->row_scale;
  args.gain = packed_gain(number);
  return args;
}

void TiledProducts::quantize(const TiledProduct& product) {
  const TokenArgs args = token_args(product);
  const size_t threads = std::min<size_t>(round_up(args.out.k / run_inputs, warp_lanes), token_threads);
  stream_.launch(context_.kernels().quantize_tokens, {product.tokens, threads}, args);
}

GemmMemory TiledProducts::memory_at(float* sums, uint32_t first_output) const {
  return {memory_.weights,           memory_.tokens,
          sums + first_output,       memory_.output_scales + first_output,
          memory_.token_scales,      memory_.bias + first_output,
          memory_.library_workspace, path_.library_workspace};
}

const std::optional<lt::Algorithm>& TiledProducts::algorithm_for(const Gemm& gemm) {
  if (const auto known = algorithms_.find(gemm); known != algorithms_.end()) return known->second;
  const Matmul matmul(*path_.library, gemm, memory_at(nullptr, 0));
  if (const auto tuned = path_.cache->find(gemm, path_.library_workspace)) {
    if (matmul.accepts(tuned->algorithm)) return algorithms_[gemm] = tuned->algorithm;
    if (std::has_single_bit(gemm.n)) path_.cache->report_stale();  // it need not suit the smaller batches of its bucket
  }
  const std::vector<lt::Algorithm> suggested = matmul.suggestions(1);
  return algorithms_[gemm] = suggested.empty() ? std::nullopt : std::optional(suggested.front());
}

// With as much in its epilogue as the library will take for every tile. Scales come before the bias, so without them
// nothing can follow: int8 and fp16 have no scales there, and FP8 has ours only on sm_90, where a bias would be bf16.
Gemm TiledProducts::first_gemm(const TiledProduct& product) {
  const Number number = path_.kernel->number;
  const Gemm plain{number, tile_outputs(product), product.tokens, padded_inputs(inputs_of(product)), product.stride};
  if (!path_.library || product.stored == nullptr) return plain;
  Gemm fused = plain;
  fused.bias = std::any_of(product.stored->parts, product.stored->parts + max_parts,
                           [](const StoredPart& part) { return part.bias != nullptr; });
  fused.scales =
      number == Number::fp8 && !fused.bias && context_.facts().sm == 90 && path_.library->version() >= 120900;
  if (!fused.scales && number != Number::bf16) return plain;
  const uint32_t last_tile = narrow((std::max<size_t>(1, padded_length(outputs_of(product))) - 1) % plain.m + 1);
  const uint32_t activation = product.activation == Activation::relu        ? lt::epilogue_relu
                              : product.activation == Activation::gelu_tanh ? lt::epilogue_gelu
                                                                            : 0;
  for (const uint32_t wanted : {activation, 0U}) {
    fused.activation = wanted;
    Gemm last = fused;
    last.m = last_tile;
    if (algorithm_for(fused) && algorithm_for(last)) return fused;
  }
  return plain;
}

std::vector<Gemm> TiledProducts::gemms_of(const TiledProduct& product) {
  const size_t length = padded_length(outputs_of(product));
  if (length == 0) return {};
  std::vector<Gemm> gemms(2, first_gemm(product));
  gemms.back().m = narrow((length - 1) % gemms.front().m + 1);
  for (const Gemm& gemm : gemms) {
    if (algorithm_for(gemm)) continue;
    throw DriverError("cublasLtMatmulAlgoGetHeuristic", code::not_supported,
                      fmt::format("asking {} for {} products of {} by {} by {}", path_.library->describe(),
                                  name_of(gemm.number), gemm.m, gemm.n, gemm.k));
  }
  return gemms;
}

std::vector<TunedGemm> TiledProducts::tune(std::span<const Gemm> gemms, bool exhaustive, Reporter& reporter) {
  size_t floats = 0;
  for (const Gemm& gemm : gemms) floats = std::max(floats, size_t{gemm.n} * gemm.stride);
  const DeviceBuffer sums(context_, floats * sizeof(float), "tuning");
  stream_.synchronize();
  algorithms_.clear();
  return gpu::tune(context_, *path_.library, *path_.cache, gemms, memory_at(sums.device<float>(), 0), exhaustive,
                   reporter);
}

void TiledProducts::multiply_tile(const TiledProduct& product, Gemm gemm, uint32_t first, uint32_t count) {
  gemm.m = count;
  if (!path_.library) {
    return stream_.launch(context_.kernels().gemm_tiles_int8,
                          {{count / stored_tile, divide_up(gemm.n, stored_tile)}, block_threads},
                          {memory_.weights, memory_.tokens, gemm.n, gemm.k,
                           reinterpret_cast<int32_t*>(product.sums) + first, gemm.stride});
  }
  const Matmul matmul(*path_.library, gemm, memory_at(product.sums, first));
  if (const auto& algorithm = algorithm_for(gemm); algorithm && matmul.queue(*algorithm, stream_)) return;
  for (const lt::Algorithm& other : matmul.suggestions(4)) {  // passing the check did not promise a run
    if (!matmul.queue(other, stream_)) continue;
    if (is_tuned(gemm)) path_.cache->report_stale();
    algorithms_[gemm] = other;
    return;
  }
  throw DriverError("cublasLtMatmul", code::not_supported,
                    fmt::format("multiplying {} by {} by {} in {}", gemm.m, gemm.n, gemm.k, name_of(gemm.number)));
}

void TiledProducts::unpack_packed(const TiledProduct& product, uint32_t first, uint32_t count) {
  const auto& matrix = std::get<PackedMatrix>(*product.matrix);
  const MatrixView& view = *product.packed;
  UnpackPackedArgs args{.runs = view.runs,
                        .length = narrow(matrix.length()),
                        .first_output = first,
                        .outputs = count,
                        .out = {memory_.weights, nullptr, padded_inputs(inputs_of(product)), path_.kernel->number}};
  pieces_.clear();
  size_t bytes = 0, starts[2];
  for (const codes::Plane plane : {codes::coarse, codes::fine}) {
    const uint32_t resident = view.rows[plane], end = product.streams ? view.runs.rows(plane) : resident;
    args.planes[plane] = {view.planes[plane], nullptr, resident, end};
    bytes = round_up(bytes, Arena::alignment);
    starts[plane] = bytes;
    for (uint32_t row = resident; row < end; row += pieces_.back().rows) {
      const CodeRows run = matrix.rows_from(plane, row, first);
      pieces_.push_back({reinterpret_cast<const std::byte*>(run.codes), view.runs.ends[run.code] - row,
                         count / 8 * codes::bits_of(run.code), run.row_bytes, bytes});
      bytes += pieces_.back().rows * pieces_.back().bytes;
    }
  }
  const auto launch = [&](const uint8_t* tile) {
    for (size_t plane = 0; plane < 2 && tile != nullptr; ++plane) args.planes[plane].streamed = tile + starts[plane];
    stream_.launch(context_.kernels().unpack_packed,
                   {{divide_up(count, codes::tile), args.out.k / tile_inputs}, block_threads}, args);
  };
  if (pieces_.empty()) return launch(nullptr);
  streamer_->send(pieces_);
  streamer_->take(stream_, launch);
}

void TiledProducts::for_each_tile(const TiledProduct& product,
                                  FunctionRef<void(const StoredView&, uint32_t first, uint32_t count)> queue) {
  const auto& matrix = std::get<SourceMatrix>(*product.matrix);
  const uint32_t outputs = outputs_of(product), length = narrow(padded_length(outputs)), step = tile_outputs(product);
  for (uint32_t first = 0; first < length; first += step) {
    const uint32_t count = std::min(step, length - first), end = std::min(first + count, outputs);
    const bool resident = end <= product.stored->outputs;  // a tile that is there only in part is sent whole
    StoredView view = *product.stored;
    std::array<size_t, max_parts> offsets{};
    size_t bytes = 0;
    pieces_.clear();
    const size_t parts = for_each_joined_part(matrix, [&](size_t index, const JoinedPart& joined) {
      StoredPart& part = view.parts[index];
      const uint32_t skipped = joined.outputs_before(first);
      part.outputs = joined.outputs_before(end) - skipped;
      part.first_output += skipped;
      if (part.bias != nullptr) part.bias += skipped;
      if (resident && part.outputs > 0) part.rows += size_t{skipped} * part.row_bytes;
      bytes = round_up(bytes, Arena::alignment);
      offsets[index] = bytes;
      joined.for_each_range(
          skipped, skipped + part.outputs, [&](const SourceMatrix::Part& source, size_t row, size_t rows) {
            pieces_.push_back(
                {source.weights.data + row * part.row_bytes, rows, part.row_bytes, part.row_bytes, bytes});
            bytes += rows * part.row_bytes;
          });
    });
    const auto launch = [&](const uint8_t* tile) {
      for (size_t i = 0; i < parts && tile != nullptr; ++i) view.parts[i].rows = tile + offsets[i];
      queue(view, first, count);
    };
    if (resident || pieces_.empty()) {
      launch(nullptr);
      continue;
    }
    streamer_->send(pieces_);
    streamer_->take(stream_, launch);
  }
}

FinishTokensArgs TiledProducts::multiply(const TiledProduct& product) {
  const Gemm gemm = first_gemm(product);
  FinishTokensArgs args{.sums = product.sums,
                        .integer_sums = static_cast<uint32_t>(gemm.number == Number::int8),
                        .token_scales = gemm.scales ? nullptr : token_args(product).out.scales,
                        .list = product.list,
                        .values = product.sums,
                        .stride = product.stride};
  if (product.packed != nullptr) {
    for (uint32_t first = 0; first < product.stride; first += gemm.m) {
      unpack_packed(product, first, std::min(gemm.m, product.stride - first));
      multiply_tile(product, gemm, first, std::min(gemm.m, product.stride - first));
    }
    const auto& matrix = std::get<PackedMatrix>(*product.matrix);
    args.chunk = narrow(std::min<size_t>(matrix.rotation.block, token_buffer));
    args.blocks = narrow(matrix.rotation.blocks);
    args.matrix = *product.packed;
    args.input = product.input;
    args.bytes = narrow(product.streams ? matrix.codes.size()
                                        : matrix.plane_rows(codes::coarse, 0, args.matrix.rows[0]).size() +
                                              matrix.plane_rows(codes::fine, 0, args.matrix.rows[1]).size());
    return args;
  }
  bool has_bias = false;
  for_each_tile(product, [&](const StoredView& view, uint32_t first, uint32_t count) {
    const Operand out{memory_.weights, scales_outputs(product) ? memory_.output_scales + first : nullptr, gemm.k,
                      gemm.number};
    stream_.launch(context_.kernels().unpack_stored, {count / (block_threads / warp_lanes), block_threads},
                   {view, first, count, product.input.width, out, memory_.bias + first});
    multiply_tile(product, gemm, first, count);
    for (const StoredPart& part : view.parts)
      args.bytes += part.outputs * part.row_bytes, has_bias |= part.bias != nullptr;
  });
  if (scales_outputs(product) && !gemm.scales) args.output_scales = memory_.output_scales;
  if (has_bias && !gemm.bias) args.bias = memory_.bias;
  args.outputs_on_card = outputs_of(product);
  args.outputs = RowSplit::all_of(*product.matrix).coarse;
  return args;
}

void TiledProducts::finish(const FinishTokensArgs& args, size_t tokens) {
  stream_.launch(context_.kernels().finish_tokens,
                 {tokens, std::clamp<size_t>(round_up(args.stride / 8, warp_lanes), 64, token_threads)}, args);
}

}  // namespace hotrow::gpu
