// The Launcher's products for long batches, in tiles (gpu/prefill/).
#include <algorithm>
#include <set>
#include <utility>

#include "gpu/model/launcher.h"
#include "runtime/weights/codes.h"

namespace hotrow::gpu {

bool Launcher::is_tiled(const ProductSpec& product) const {
  if (tiles_ == nullptr || model_.matrices(product).empty()) return false;
  const PrefillPath& path = tiles_->path();
  if (product.routed && !path.tiles_experts_of(config_.specs[product.layer].down().weights())) return false;
  if (streams_) return true;
  // A GEMM of tiles has one coefficient for both planes of a row, so it cannot select.
  if (!path.library || (model_.packing && reading_ != Reading::every_row)) return false;
  return tokens_ * product.uses_per_token >= path.least_tokens * product.matrices;
}

TiledProduct Launcher::tiled_product(const ProductSpec& product, size_t expert) const {
  const size_t view = weights_.product(product).first_view + expert;
  TiledProduct tiled{.matrix = &model_.matrices(product)[expert],
                     .packed = model_.packing ? &weights_.host_packed_view(view) : nullptr,
                     .stored = model_.packing ? nullptr : &weights_.host_stored_view(view),
                     .streams = streams_,
                     .input = input_of(product),
                     .tokens = tokens_,
                     .list = product.routed ? work_.expert_lists + expert * tokens_ : nullptr,
                     .sums = product.routed ? tiles_->expert_sums() : values_of(product),
                     .stride = output_stride(product)};
  const bool whole = tiled.stored != nullptr && (streams_ || tiled.stored->outputs == product.outputs);
  if (product.to == Port::neurons && !config_.neuron.gated && !product.routed && whole)
    tiled.activation = config_.neuron.activation;
  return tiled;
}

// Only the host can give the library a size, so it waits for the router.
void Launcher::sum_tiled_experts(const ProductSpec& product) {
  const std::span<const uint32_t> counts = await_expert_counts(product.layer);
  for (size_t expert = 0; expert < counts.size(); ++expert) {
    const bool on_cpu = streamed_experts_ != nullptr ? streamed_experts_->is_on_cpu(expert)
                                                     : weights_.place_of(product, expert) == nullptr;
    if (counts[expert] == 0 || on_cpu) continue;
    TiledProduct tiled = tiled_product(product, expert);
    tiled.tokens = counts[expert];
    tiles_->quantize(tiled);
    FinishTokensArgs args = tiles_->multiply(tiled);
    // The sums go to their uses, and are finished there with those of the other experts.
    args.values = values_of(product);
    args.chunk = std::min<uint32_t>(args.chunk, codes::tile);
    args.bytes_read = &work_.counters->layers;
    tiles_->finish(args, tiled.tokens);
  }
}

// With no library, stored rows are multiplied as they are.
void Launcher::stream_stored(const ProductSpec& product, const TiledProduct& tiled) {
  StoredArgs args = stored_args(product);
  args.views = nullptr;
  args.input = prepare(tiled.input, tokens_);
  args.parts = 1;
  args.tokens = tokens_;
  tiles_->for_each_tile(tiled, [&](const StoredView& view, uint32_t /*first*/, uint32_t /*count*/) {
    for (const StoredPart& part : view.parts) {
      if (part.outputs == 0) continue;
      args.only_part = part;
      launch_stored(args, part.outputs, is_float(part.type), tokens_, 1);
    }
  });
}

void Launcher::sum_tiled(const ProductSpec& product) {
  if (product.routed) return sum_tiled_experts(product);
  const TiledProduct tiled = tiled_product(product, 0);
  if (!tiles_->path().kernel) return stream_stored(product, tiled);
  if (!std::exchange(next_is_quantized_, false)) tiles_->quantize(tiled);
  unfinished_ = tiles_->multiply(tiled);
  if (product.to == Port::neurons) activated_[product.ffn] = tiles_->activates(tiled);
}

bool Launcher::finishes_by_token(const ProductSpec& product) const {
  return is_tiled(product) && tiles_->path().kernel && !product.routed;
}

void Launcher::finish_tiled(const ProductSpec& product, bool with_host_sums) {
  FinishTokensArgs& args = unfinished_;
  args.host_sums = with_host_sums ? host_sums_of(product) : nullptr;
  args.mixer = weights_.product(product).rotation;
  args.bytes += args.matrix.fixed_bytes;
  args.bytes_read = &work_.counters->layers;
  if (product.to == Port::residual) args.branch = branch_of(product);

  // The same kernel prepares the next product's input, unless the mixer has to run first, or streams be mixed.
  const LayerSpec& layer = config_.specs[product.layer];
  const bool next_layer = layer.ends_with(product) && layer.index + 1 < config_.layers;
  const ProductSpec* next =
      next_layer ? &config_.specs[layer.index + 1].products.front() : layer.directly_after(product);
  const bool awaits_mix =
      next != nullptr && layer.has_streams() && product.to == Port::residual && next->from == Port::residual;
  next_is_quantized_ = next != nullptr && !awaits_mix && finishes_by_token(*next);
  if (next_is_quantized_) args.next = tiles_->token_args(tiled_product(*next, 0));
  tiles_->finish(args, tokens_);
}

std::vector<Gemm> Launcher::library_gemms(size_t first_layer, size_t tokens, bool streams) {
  set_batch(tokens, Reading::every_row, streams);
  std::set<Gemm> gemms;
  for (size_t layer = first_layer; layer < config_.layers; ++layer) {
    for (const ProductSpec& product : config_.specs[layer].products) {
      for (size_t expert = 0; is_tiled(product) && expert < product.matrices; ++expert) {
        for (const Gemm& gemm : tiles_->gemms_of(tiled_product(product, expert))) gemms.insert(gemm);
      }
    }
  }
  return {gemms.begin(), gemms.end()};
}

}  // namespace hotrow::gpu
