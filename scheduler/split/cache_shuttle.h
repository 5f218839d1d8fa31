#pragma once

#include "cpu/device.h"
#include "gpu/model/device.h"

namespace hotrow {

// Lets the card attend in a layer whose KV cache is on the host. The pages that a batch sees are sent to it, and those
// that it writes come back.
class CacheShuttle {
 public:
  // Both must outlive it.
  CacheShuttle(const cpu::Device& cpu, gpu::Device& gpu, uint64_t pinned_bytes);

  // The cache has begun it.
  void start_batch(const Batch& batch);
  // These two come before and after the layer's attention is queued.
  void send(size_t layer);
  void queue_return(size_t layer);
  // Waits for the pages that are on their way back, and stores them.
  void finish_return();
  // For a layer whose cache is on the card: gives the host a copy of the pages that the batch has written.
  void mirror(size_t layer);

 private:
  // A sequence's positions in the batch.
  struct Reach {
    size_t first = SIZE_MAX;
    size_t last = 0;
  };

  size_t owner_of(size_t layer) const;
  void list_pages(size_t layer, FunctionRef<bool(const Reach&, size_t index)> is_wanted);
  void list_written_pages(size_t layer);
  void queue_to_host(size_t layer, std::span<const Page> pages);
  void store(size_t layer, std::span<const Page> pages);
  void for_each_staged_part(size_t layer, FunctionRef<void(std::span<const Page>)> move) const;
  void for_each_part(size_t layer, std::span<const Page> pages,
                     FunctionRef<void(uint8_t* host, std::byte* staged, size_t bytes)> copy);
  void for_each_run(size_t layer, std::span<const Page> pages,
                    FunctionRef<void(uint8_t* card, std::byte* staged, size_t bytes)> copy);

  const cpu::Device& cpu_;
  gpu::Device& gpu_;
  const KvCache& cache_;
  gpu::PinnedBuffer staged_;    // pages as the card has them
  gpu::Event copied_;           // the last copy to or from there
  std::vector<Reach> reaches_;  // [sequences]
  std::vector<Page> pages_;
  std::optional<size_t> returning_layer_;
};

}  // namespace hotrow
