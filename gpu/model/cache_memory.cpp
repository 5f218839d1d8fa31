#include "gpu/model/cache_memory.h"

#include <algorithm>

#include "gpu/kernels/indexer.h"

namespace hotrow::gpu {
namespace {

size_t table_entries(const CacheLayout& layout) { return layout.capacity.sequences * layout.table_size(); }

size_t index_score_count(const CacheLayout& layout, size_t layer) {
  const CacheLayout::Layer& shape = layout.layers[layer];
  return shape.indexer.heads > 0 ? index_round_tokens * layout.table_size() * shape.page_blocks() : 0;
}

uint64_t table_bytes(const CacheLayout& layout) {
  return round_up(table_entries(layout) * sizeof(Page), Arena::alignment);
}

uint64_t largest_visitor(const CacheLayout& layout, const Placement& placement) {
  uint64_t most = 0;
  for (size_t layer = 0; layer < layout.layers.size(); ++layer) {
    if (CacheMemory::is_visitor(layout, placement, layer))
      most = std::max(most, layout.pages(layer) * layout.layers[layer].page_bytes());
  }
  return most;
}

}  // namespace

CacheMemory::CacheMemory(Context& context, const KvCache& cache, const Placement& placement, bool streams)
    : cache_(cache),
      placement_(placement),
      streams_(streams),
      pages_(layout().layers.size()),
      tables_(layout().groups.size()),
      sent_(context, tables_.size() * table_entries(layout()) * sizeof(Page), "the page tables") {
  std::fill_n(sent_.host<Page>(), tables_.size() * table_entries(layout()), no_page);
}

// An indexer's keys are kept differently on the two devices.
bool CacheMemory::is_visitor(const CacheLayout& layout, const Placement& placement, size_t layer) {
  const CacheLayout::Layer& shape = layout.layers[layer];
  return !placement.layers[layer].attention_on_gpu && shape.page_bytes() > 0 && shape.indexer.heads == 0;
}

uint64_t CacheMemory::visitors_footprint(const CacheLayout& layout, const Placement& placement) {
  const uint64_t pages = round_up(largest_visitor(layout, placement), Arena::alignment);
  return pages > 0 ? pages + layout.groups.size() * table_bytes(layout) : 0;
}

uint64_t CacheMemory::visitors_pinned_bytes(const CacheLayout& layout, const Placement& placement) {
  uint64_t page_bytes = 0;
  for (size_t layer = 0; layer < layout.layers.size(); ++layer) {
    if (is_visitor(layout, placement, layer)) page_bytes = std::max(page_bytes, layout.layers[layer].page_bytes());
  }
  return page_bytes * (placement.largest_batch() / page_tokens + 2 * layout.capacity.sequences);
}

uint64_t CacheMemory::footprint(const CacheLayout& layout, size_t layer) {
  if (layout.bytes(layer) == 0) return 0;
  return round_up(layout.bytes(layer), Arena::alignment) + table_bytes(layout) +
         round_up(index_score_count(layout, layer) * sizeof(float), Arena::alignment);
}

void CacheMemory::lay_out(Arena& arena) {
  std::vector<bool> has_table(tables_.size());
  size_t scores = 0;
  uint8_t* visitors = nullptr;
  if (streams_) arena.take(visitors, largest_visitor(layout(), placement_));
  for (size_t layer = 0; layer < pages_.size(); ++layer) {
    if (layout().bytes(layer) == 0) continue;
    if (placement_.layers[layer].attention_on_gpu) {
      arena.take(pages_[layer], layout().bytes(layer));
      scores = std::max(scores, index_score_count(layout(), layer));
    } else if (streams_ && is_visitor(layout(), placement_, layer)) {
      pages_[layer] = visitors;
    } else {
      continue;
    }
    if (layout().layers[layer].page_bytes() == 0) continue;
    const size_t group = layout().layers[layer].group;
    if (!has_table[group]) arena.take(tables_[group], table_entries(layout()));
    has_table[group] = true;
  }
  arena.take(index_scores_, scores);
}

uint16_t* CacheMemory::index_pages(size_t layer) const {
  return reinterpret_cast<uint16_t*>(pages_[layer] + layout().pages(layer) * layout().layers[layer].page_bytes());
}

void CacheMemory::send_table(size_t group, size_t sequence, Stream& stream) {
  const std::span<const Page> table = cache_.sequence(sequence).pages(group);
  const size_t start = sequence * layout().table_size();
  Page* sent = sent_.host<Page>() + group * table_entries(layout()) + start;
  size_t first = table.size(), end = 0;
  for (size_t page = 0; page < table.size(); ++page) {
    if (table[page] == no_page || table[page] == sent[page]) continue;
    sent[page] = table[page];
    first = std::min(first, page);
    end = page + 1;
  }
  if (first < end) stream.copy_to_device(tables_[group] + start + first, sent + first, (end - first) * sizeof(Page));
}

void CacheMemory::begin(const Batch& batch, Stream& stream) {
  for (const PageCopy& copy : cache_.copies()) {
    for (size_t layer = 0; layer < pages_.size(); ++layer) {
      const CacheLayout::Layer& shape = layout().layers[layer];
      if (!placement_.layers[layer].attention_on_gpu || pages_[layer] == nullptr || shape.group != copy.group) continue;
      const auto copy_among = [&](uint8_t* pages, uint64_t bytes) {
        stream.copy_on_device(pages + copy.to * bytes, pages + copy.from * bytes, bytes);
      };
      copy_among(pages_[layer], shape.page_bytes());
      copy_among(reinterpret_cast<uint8_t*>(index_pages(layer)), shape.index_page_bytes());
    }
  }
  for (size_t token = 0; token < batch.tokens.size(); ++token) {
    const size_t sequence = batch.place(token).sequence;
    if (token > 0 && sequence == batch.place(token - 1).sequence) continue;
    for (size_t group = 0; group < tables_.size(); ++group) {
      if (tables_[group] != nullptr) send_table(group, sequence, stream);
    }
  }
}

}  // namespace hotrow::gpu
