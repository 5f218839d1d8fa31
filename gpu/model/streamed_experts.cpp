#include "gpu/model/streamed_experts.h"

#include <algorithm>

#include "gpu/model/footprint.h"
#include "runtime/base/mapped_file.h"

namespace hotrow::gpu {
namespace {

// Or gathering it would wait for each page in turn.
void request_from_disk(const Model& model, const LayerSpec& spec, size_t expert) {
  for (const ProductSpec& product : spec.routed_products()) {
    const Matrix& matrix = model.matrices(product)[expert];
    for (size_t piece = 0; piece < footprint::frame_pieces(matrix); ++piece)
      request_pages(footprint::frame_piece(matrix, piece));
  }
}

}  // namespace

StreamedExperts::StreamedExperts(Context& context, Stream& stream, const Model& model, const Placement& placement,
                                 const Weights& weights, TiledProducts& tiles)
    : stream_(stream),
      model_(model),
      placement_(placement),
      weights_(weights),
      tiles_(tiles),
      pinned_views_(context, 2 * model.config.most_experts() * sizeof(AnyView), "the table of streamed experts") {}

bool StreamedExperts::are_tiled(size_t layer) const {
  return tiles_.path().tiles_experts_of(model_.config.specs[layer].down().weights());
}

void StreamedExperts::send_ahead(size_t layer, size_t tokens) {
  const LayerSpec& spec = model_.config.specs[layer];
  const size_t usual_uses = tokens * spec.router().used / spec.router().experts;
  clear_runs();
  if (are_tiled(layer) || usual_uses < 4 * std::max<size_t>(1, tiles_.path().least_streamed_uses)) return;
  for (uint32_t expert = 0; expert < spec.router().experts && runs_.size() < 2; ++expert) {
    if (!placement_.layers[layer].is_resident(spec, expert))
      add_to_run(model_.matrices(spec.gate_up())[expert], expert);
  }
  for (; runs_ahead_ < runs_.size(); ++runs_ahead_) send_run(runs_ahead_);
}

bool StreamedExperts::share_out(size_t layer, size_t tokens, std::span<const uint32_t> counts) {
  const LayerSpec& spec = model_.config.specs[layer];
  const size_t least_uses = tiles_.path().least_streamed_uses;
  where_.assign(counts.size(), Where::card);
  rare_.clear();
  for (uint32_t expert = 0; expert < counts.size(); ++expert) {
    if (placement_.layers[layer].is_resident(spec, expert)) continue;
    // The expert that ended those runs is sent too, so that they end there again.
    const bool is_ahead = runs_ahead_ > 0 && expert <= runs_.back().end_expert;
    where_[expert] = is_ahead || counts[expert] > 0 ? Where::sent : Where::unused;
    if (!is_ahead && counts[expert] > 0 && counts[expert] < least_uses) rare_.push_back(expert);
    if (model_.pages_experts && where_[expert] == Where::sent) request_from_disk(model_, spec, expert);
  }

  // The rarest first, as far as the CPU has room for their activations.
  std::ranges::stable_sort(rare_, {}, [&](uint32_t expert) { return counts[expert]; });
  size_t room = placement_.max_batch * spec.router().used, taken = 0;
  double saved_experts = 0;  // in the time of sending one
  for (; taken < rare_.size() && counts[rare_[taken]] <= room; ++taken) {
    room -= counts[rare_[taken]];
    saved_experts += 1 - static_cast<double>(counts[rare_[taken]]) / static_cast<double>(least_uses);
  }
  // For the CPU to take any, every token crosses the bus and comes back.
  const auto exchanged_bytes = static_cast<double>(2 * tokens * spec.down().outputs * sizeof(float));
  if (saved_experts * static_cast<double>(weights_.layer(layer).frame_bytes) <= exchanged_bytes) return false;
  for (const uint32_t expert : std::span(rare_).first(taken)) where_[expert] = Where::cpu;
  return true;
}

void StreamedExperts::clear_runs() {
  pieces_.clear();
  runs_.clear();
  run_bytes_ = 0;
}

void StreamedExperts::send_run(size_t index) {
  const size_t first_piece = index > 0 ? runs_[index - 1].end_piece : 0;
  tiles_.streamer().send(std::span(pieces_).first(runs_[index].end_piece).subspan(first_piece));
}

// Returns where the matrix will be.
const uint8_t* StreamedExperts::add_to_run(const Matrix& matrix, uint32_t expert) {
  const Streamer& streamer = tiles_.streamer();
  const size_t pieces = footprint::frame_pieces(matrix), bytes = footprint::piece_offset(matrix, pieces);
  if (run_bytes_ > 0 && run_bytes_ + bytes + Arena::alignment > streamer.tile_bytes()) {  // kernels read a word more
    runs_.push_back({expert, pieces_.size()});
    run_bytes_ = 0;
  }
  const size_t start = run_bytes_;
  for (size_t piece = 0; piece < pieces; ++piece) {
    const Bytes source = footprint::frame_piece(matrix, piece);
    pieces_.push_back({source.data(), 1, source.size(), 0, start + footprint::piece_offset(matrix, piece)});
  }
  run_bytes_ += bytes;
  return streamer.next_tile(runs_.size()) + start;
}

void StreamedExperts::send_views(const ProductSpec& product) {
  const bool tiled = are_tiled(product.layer);
  clear_runs();
  const size_t offset = first_view(product) * sizeof(AnyView);
  for (uint32_t expert = 0; expert < product.matrices; ++expert) {
    const uint8_t* place = weights_.place_of(product, expert);
    if (where_[expert] == Where::sent) {  // TiledProducts sends large ones itself, and does not look here for them
      place = tiled ? tiles_.streamer().next_tile(0) : add_to_run(model_.matrices(product)[expert], expert);
    }
    if (model_.packing) {
      pinned_views_.host<MatrixView>(offset)[expert] = weights_.packed_view_at(product, expert, place);
    } else {
      pinned_views_.host<StoredView>(offset)[expert] = weights_.stored_view_at(product, expert, place);
    }
  }
  stream_.copy_to_device(static_cast<std::byte*>(tiles_.expert_views()) + offset, pinned_views_.host(offset),
                         product.matrices * (model_.packing ? sizeof(MatrixView) : sizeof(StoredView)));
}

void StreamedExperts::send_rows(FunctionRef<void(uint32_t, uint32_t)> launch) {
  const auto experts = static_cast<uint32_t>(where_.size());
  if (pieces_.empty()) return launch(0, experts);
  runs_.push_back({experts, pieces_.size()});
  for (size_t index = 0; index < runs_.size(); ++index) {
    if (index >= runs_ahead_) send_run(index);
    const uint32_t first = index > 0 ? runs_[index - 1].end_expert : 0;
    tiles_.streamer().take(stream_, [&](const uint8_t* /*tile*/) { launch(first, runs_[index].end_expert - first); });
  }
  runs_ahead_ = 0;
}

}  // namespace hotrow::gpu
