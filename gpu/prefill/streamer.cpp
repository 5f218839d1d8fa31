#include "gpu/prefill/streamer.h"

#include <algorithm>
#include <cstring>

#include "runtime/base/units.h"

namespace hotrow::gpu {
namespace {

constexpr size_t task_bytes = 256 * KiB;

// What the piece has of the tile's bytes from `first` to before `end`.
void gather(const Streamer::Piece& piece, size_t first, size_t end, std::byte* tile) {
  first = std::max(first, piece.offset);
  end = std::min(end, piece.offset + piece.rows * piece.bytes);
  if (first >= end) return;
  const std::byte* row = piece.from + (first - piece.offset) / piece.bytes * piece.stride;
  for (size_t skipped = (first - piece.offset) % piece.bytes; first < end; skipped = 0) {
    const size_t count = std::min(piece.bytes - skipped, end - first);
    std::memcpy(tile + first, row + skipped, count);
    first += count;
    row += piece.stride;
  }
}

}  // namespace

Streamer::Streamer(Context& context, uint8_t* device, size_t tile_bytes, Parallel parallel)
    : device_(device),
      tile_bytes_(tile_bytes),
      parallel_(std::move(parallel)),
      pinned_(context, 2 * tile_bytes, "streaming weights"),
      copies_(context),
      arrived_{Event(context), Event(context)},
      consumed_{Event(context), Event(context)} {}

void Streamer::send(std::span<const Piece> pieces) {
  const size_t buffer = sent_ % 2, bytes = pieces.back().offset + pieces.back().rows * pieces.back().bytes;
  if (bytes > tile_bytes_) throw std::length_error("a streamed tile is larger than its buffer");
  std::byte* staged = pinned_.host(buffer * tile_bytes_);
  arrived_[buffer].synchronize();
  parallel_(divide_up(bytes, task_bytes), [&](size_t task) {
    for (const Piece& piece : pieces) gather(piece, task * task_bytes, (task + 1) * task_bytes, staged);
  });
  copies_.wait(consumed_[buffer]);
  copies_.copy_to_device(device_ + buffer * tile_bytes_, staged, bytes);
  copies_.record(arrived_[buffer]);
  ++sent_;
  bytes_sent_ += bytes;
}

void Streamer::take(Stream& stream, FunctionRef<void(const uint8_t* tile)> queue) {
  stream.wait(arrived_[taken_ % 2]);
  queue(next_tile(0));
  stream.record(consumed_[taken_ % 2]);
  ++taken_;
}

}  // namespace hotrow::gpu
