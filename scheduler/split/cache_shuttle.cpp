#include "scheduler/split/cache_shuttle.h"

#include <algorithm>
#include <cstring>

namespace hotrow {

CacheShuttle::CacheShuttle(const cpu::Device& cpu, gpu::Device& gpu, uint64_t pinned_bytes)
    : cpu_(cpu),
      gpu_(gpu),
      cache_(cpu.cache()),
      staged_(gpu.context(), pinned_bytes, "streaming the KV cache"),
      copied_(gpu.context()),
      reaches_(cache_.layout().capacity.sequences) {}

void CacheShuttle::start_batch(const Batch& batch) {
  std::ranges::fill(reaches_, Reach());
  for (size_t token = 0; token < batch.tokens.size(); ++token) {
    const Place place = batch.place(token);
    Reach& reach = reaches_[place.sequence];
    reach.first = std::min<size_t>(reach.first, place.position);
    reach.last = place.position;
  }
}

size_t CacheShuttle::owner_of(size_t layer) const {
  return cpu_.model().config.specs[layer].attention().cache_source.value_or(layer);
}

// From among those that the batch sees. `index` is a page's place in its sequence.
void CacheShuttle::list_pages(size_t layer, FunctionRef<bool(const Reach&, size_t)> is_wanted) {
  const CacheLayout::Layer& shape = cache_.layout().layers[layer];
  pages_.clear();
  for (size_t sequence = 0; sequence < reaches_.size(); ++sequence) {
    const Reach& reach = reaches_[sequence];
    if (reach.first > reach.last) continue;
    const std::span<const Page> table = cache_.sequence(sequence).pages(shape.group);
    for (size_t index = shape.first_seen(reach.first) / page_tokens; index <= reach.last / page_tokens; ++index) {
      if (is_wanted(reach, index)) pages_.push_back(table[index]);
    }
  }
  std::ranges::sort(pages_);
  pages_.erase(std::unique(pages_.begin(), pages_.end()), pages_.end());
}

// The host keeps each head's keys and values apart.
void CacheShuttle::for_each_part(size_t layer, std::span<const Page> pages,
                                 FunctionRef<void(uint8_t*, std::byte*, size_t)> copy) {
  const CacheLayout::Layer& shape = cache_.layout().layers[layer];
  cpu_.team().run(pages.size(), [&](size_t index, size_t /*thread*/) {
    std::byte* staged = staged_.host(index * shape.page_bytes());
    for (size_t head = 0; head < shape.kv_heads; ++head) {
      for (const cpu::CachePart part : {cpu::CachePart::keys, cpu::CachePart::values}) {
        const size_t bytes = cpu::format_of(shape.head, part).bytes();
        copy(cpu_.cache_pages().at(layer, part, head, pages[index]), staged, bytes);
        staged += bytes;
      }
    }
  });
}

void CacheShuttle::for_each_run(size_t layer, std::span<const Page> pages,
                                FunctionRef<void(uint8_t*, std::byte*, size_t)> copy) {
  const uint64_t bytes = cache_.layout().layers[layer].page_bytes();
  for (size_t first = 0, end = 1; first < pages.size(); ++end) {
    if (end < pages.size() && pages[end] == pages[end - 1] + 1) continue;
    copy(gpu_.weights().cache().pages(layer) + pages[first] * bytes, staged_.host(first * bytes),
         (end - first) * bytes);
    first = end;
  }
}

// The listed pages, as many at a time as the pinned memory holds.
void CacheShuttle::for_each_staged_part(size_t layer, FunctionRef<void(std::span<const Page>)> move) const {
  const size_t room = staged_.size() / cache_.layout().layers[layer].page_bytes();
  for (size_t first = 0; first < pages_.size(); first += room)
    move(std::span(pages_).subspan(first, std::min(room, pages_.size() - first)));
}

void CacheShuttle::send(size_t layer) {
  finish_return();
  const size_t owner = owner_of(layer);
  if (owner == layer) cpu_.cache_pages().copy(layer, cache_.copies());
  // A page that the batch leaves unfinished goes too, so that it comes back without another layer's bytes.
  list_pages(layer, [&](const Reach& reach, size_t index) {
    return owner != layer || index * page_tokens < reach.first || (index + 1) * page_tokens > reach.last + 1;
  });
  for_each_staged_part(owner, [&](std::span<const Page> pages) {
    copied_.synchronize();
    for_each_part(owner, pages,
                  [](uint8_t* host, std::byte* staged, size_t bytes) { std::memcpy(staged, host, bytes); });
    for_each_run(owner, pages, [&](uint8_t* card, std::byte* staged, size_t bytes) {
      gpu_.stream().copy_to_device(card, staged, bytes);
    });
    gpu_.stream().record(copied_);
  });
}

void CacheShuttle::list_written_pages(size_t layer) {
  list_pages(layer, [](const Reach& reach, size_t index) { return index >= reach.first / page_tokens; });
}

void CacheShuttle::queue_to_host(size_t layer, std::span<const Page> pages) {
  for_each_run(layer, pages, [&](uint8_t* card, std::byte* staged, size_t bytes) {
    gpu_.stream().copy_to_host(staged, card, bytes);
  });
  gpu_.stream().record(copied_);
}

void CacheShuttle::store(size_t layer, std::span<const Page> pages) {
  copied_.synchronize();
  for_each_part(layer, pages, [](uint8_t* host, std::byte* staged, size_t bytes) { std::memcpy(host, staged, bytes); });
}

void CacheShuttle::queue_return(size_t layer) {
  if (owner_of(layer) != layer) return;
  list_written_pages(layer);
  queue_to_host(layer, pages_);
  returning_layer_ = layer;
}

void CacheShuttle::finish_return() {
  if (!returning_layer_) return;
  store(*returning_layer_, pages_);
  returning_layer_.reset();
}

void CacheShuttle::mirror(size_t layer) {
  list_written_pages(layer);
  for_each_staged_part(layer, [&](std::span<const Page> pages) {
    queue_to_host(layer, pages);
    store(layer, pages);
  });
}

}  // namespace hotrow
