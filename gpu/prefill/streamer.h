#pragma once

#include <array>
#include <span>

#include "gpu/driver/memory.h"
#include "gpu/driver/stream.h"
#include "runtime/base/function_ref.h"

namespace hotrow::gpu {

// Sends tiles of weights to the card through two buffers on each side, so that gathering one tile, copying the one
// before and multiplying the one before that all overlap.
class Streamer {
 public:
  // Runs tasks 0..count-1 on the host's threads.
  using Parallel = std::function<void(size_t count, FunctionRef<void(size_t task)> task)>;

  // `rows` runs of `bytes`, `stride` apart. They arrive one after another from `offset`.
  struct Piece {
    const std::byte* from;
    size_t rows;
    size_t bytes;
    size_t stride;
    size_t offset;
  };

  // `device` has room for two tiles.
  Streamer(Context& context, uint8_t* device, size_t tile_bytes, Parallel parallel);

  // Starts a tile on its way. At most two may be waiting for take().
  void send(std::span<const Piece> pieces);
  // Calls `queue` with where the oldest of those will be, to queue the kernels that read it on `stream`.
  void take(Stream& stream, FunctionRef<void(const uint8_t* tile)> queue);
  // Where a tile will be, if `later` others are taken first.
  const uint8_t* next_tile(size_t later) const { return device_ + (taken_ + later) % 2 * tile_bytes_; }
  size_t tile_bytes() const { return tile_bytes_; }
  uint64_t bytes_sent() const { return bytes_sent_; }

 private:
  uint8_t* device_;
  size_t tile_bytes_;
  Parallel parallel_;
  PinnedBuffer pinned_;
  Stream copies_;
  std::array<Event, 2> arrived_;
  std::array<Event, 2> consumed_;
  size_t sent_ = 0;
  size_t taken_ = 0;
  uint64_t bytes_sent_ = 0;
};

}  // namespace hotrow::gpu
