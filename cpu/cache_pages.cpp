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

// `rows` runs of `bytes`, each `stride` after the one before. The usual sizes become single moves.
void copy_runs(const uint8_t* from, uint8_t* to, size_t bytes, size_t rows, size_t stride) {
  const auto copy = [&](auto size) {
    for (size_t row = 0; row < rows; ++row) std::memcpy(to + row * stride, from + row * stride, size);
  };
  if (bytes == 8) return copy(std::integral_constant<size_t, 8>());
  if (bytes == 4) return copy(std::integral_constant<size_t, 4>());
  copy(bytes);
}

}  // namespace

void copy_positions(const VectorFormat& format, const uint8_t* from, size_t from_position, uint8_t* to,
                    size_t to_position, size_t count) {
  const auto source = static_cast<uint32_t>(from_position % page_tokens),
             target = static_cast<uint32_t>(to_position % page_tokens);
  const size_t unit = format.unit_bytes(), rows = format.transposed ? format.units() : 1;
  copy_runs(from + format.code_at(source, 0), to + format.code_at(target, 0), count * unit * format.units() / rows,
            rows, page_tokens * unit);
  if (!format.quantized()) return;
  copy_runs(from + format.scale_at(source, 0), to + format.scale_at(target, 0), count * sizeof(Half),
            format.size / cache_group, page_tokens * sizeof(Half));
}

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
