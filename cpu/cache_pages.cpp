#include "cpu/cache_pages.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/base/units.h"

namespace hotrow::cpu {
namespace {

constexpr size_t slab_pages = 16;

template <class Element>
void scatter(const VectorFormat& format, const Element* vector, uint32_t position, uint8_t* start) {
  auto* first = reinterpret_cast<Element*>(start + format.code_at(position, 0));
  if (!format.transposed) {
    std::copy_n(vector, format.size, first);
    return;
  }
  for (size_t d = 0; d < format.size; ++d) first[d * page_tokens] = vector[d];
}

// Fills `rows` rows of `to`, each with a run of `bytes` from every source in turn. The rows of both lie `stride` apart.
// A row at a time, each line of `to` is written once; and the usual sizes become single moves.
void gather_runs(std::span<const uint8_t* const> sources, size_t bytes, size_t rows, size_t stride, uint8_t* to) {
  const auto gather = [&](auto size) {
    for (size_t row = 0; row < rows * stride; row += stride) {
      for (size_t i = 0; i < sources.size(); ++i) std::memcpy(to + row + i * size, sources[i] + row, size);
    }
  };
  if (bytes == 8) return gather(std::integral_constant<size_t, 8>());
  if (bytes == 4) return gather(std::integral_constant<size_t, 4>());
  gather(bytes);
}

}  // namespace

void store_vector(const Kernels& kernels, const VectorFormat& format, std::span<const float> given, size_t position,
                  uint8_t* start) {
  const auto in_page = static_cast<uint32_t>(position % page_tokens);
  std::array<Half, max_attention_head_size> halves;
  if (format.type == CacheType::f16) {
    std::fill_n(&halves[format.size - 16], 16, Half{});
    kernels.to_halves(given.data(), given.size(), halves.data());
    return scatter(format, halves.data(), in_page, start);
  }
  std::array<float, max_attention_head_size> vector;
  std::fill(std::ranges::copy(given, vector.begin()).out, vector.begin() + format.size, 0.F);
  if (format.type == CacheType::f32) return scatter(format, vector.data(), in_page, start);
  kernels.rotate_head(format, vector.data());
  const uint32_t groups = format.size / cache_group;
  std::array<float, max_attention_head_size / cache_group> scales;
  for (uint32_t group = 0; group < groups; ++group)
    scales[group] = format.quantize(vector.data(), group, in_page, start);
  kernels.to_halves(scales.data(), groups, halves.data());
  for (uint32_t group = 0; group < groups; ++group) {
    *reinterpret_cast<Half*>(start + format.scale_at(in_page, group)) = halves[group];
  }
}

CachePages::CachePages(const CacheLayout& layout) : layout_(layout) {
  for (size_t layer = 0; layer < layout.layers.size(); ++layer) {
    const size_t pages = layout.pages(layer), slab_bytes = slab_pages * layout.layers[layer].page_bytes();
    const Buffer<uint8_t>& bytes = layers_.emplace_back(divide_up(pages, slab_pages) * slab_bytes);
    // Not in the first slab, so that a short sequence takes little memory, nor in a last one that is never filled.
    if (pages >= 2 * slab_pages) prefer_huge_pages(bytes.data() + slab_bytes, (pages / slab_pages - 1) * slab_bytes);
  }
}

uint8_t* CachePages::at(size_t layer, CachePart part, size_t kv_head, Page page) const {
  const CacheLayout::Layer& shape = layout_.layers[layer];
  const size_t skipped = part == CachePart::keys ? 0 : shape.kv_heads * shape.head.keys.bytes();
  const size_t start = (page / slab_pages * shape.page_bytes() + skipped) * slab_pages;
  return layers_[layer].data() + start +
         (kv_head * slab_pages + page % slab_pages) * format_of(shape.head, part).bytes();
}

void CachePages::gather(size_t layer, CachePart part, size_t kv_head, std::span<const Page> table,
                        std::span<const uint32_t> blocks, uint8_t* to) const {
  const VectorFormat& format = format_of(layout_.layers[layer].head, part);
  const size_t block = layout_.layers[layer].indexer.block, unit = format.unit_bytes();
  std::array<const uint8_t*, page_tokens> codes, scales;
  for (size_t i = 0; i < blocks.size(); ++i) {
    const size_t position = blocks[i] * block;
    const uint8_t* start = at(layer, part, kv_head, table[position / page_tokens]);
    codes[i] = start + format.code_at(position % page_tokens, 0);
    scales[i] = start + format.scale_at(position % page_tokens, 0);
  }
  const size_t rows = format.transposed ? format.units() : 1;
  gather_runs({codes.data(), blocks.size()}, block * unit * format.units() / rows, rows, page_tokens * unit, to);
  if (!format.quantized()) return;
  gather_runs({scales.data(), blocks.size()}, block * sizeof(Half), format.size / cache_group,
              page_tokens * sizeof(Half), to + format.scale_at(0, 0));
}

void CachePages::copy(size_t layer, std::span<const PageCopy> copies) const {
  const CacheLayout::Layer& shape = layout_.layers[layer];
  for (const PageCopy& copy : copies) {
    if (copy.group != shape.group) continue;
    for (const CachePart part : {CachePart::keys, CachePart::values}) {
      for (size_t head = 0; head < shape.kv_heads; ++head) {
        std::copy_n(at(layer, part, head, copy.from), format_of(shape.head, part).bytes(),
                    at(layer, part, head, copy.to));
      }
    }
  }
}

}  // namespace hotrow::cpu
