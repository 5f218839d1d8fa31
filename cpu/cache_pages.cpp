#include "cpu/cache_pages.h"

#include <algorithm>
#include <array>

namespace hotrow::cpu {
namespace {

template <class Element>
void scatter(const VectorFormat& format, const Element* vector, uint32_t position, uint8_t* start) {
  auto* first = reinterpret_cast<Element*>(start + format.code_at(position, 0));
  if (!format.transposed) {
    std::copy_n(vector, format.size, first);
    return;
  }
  for (size_t d = 0; d < format.size; ++d) first[d * page_tokens] = vector[d];
}

}  // namespace

void store_vector(const Kernels& kernels, const VectorFormat& format, std::span<const float> given, size_t position,
                  uint8_t* start) {
  const auto in_page = static_cast<uint32_t>(position % page_tokens);
  std::array<Half, max_head_size> halves;
  if (format.type == CacheType::f16) {
    std::fill_n(&halves[format.size - 16], 16, Half{});
    kernels.to_halves(given.data(), given.size(), halves.data());
    return scatter(format, halves.data(), in_page, start);
  }
  std::array<float, max_head_size> vector;
  std::fill(std::ranges::copy(given, vector.begin()).out, vector.begin() + format.size, 0.F);
  if (format.type == CacheType::f32) return scatter(format, vector.data(), in_page, start);
  kernels.rotate_head(format, vector.data());
  const uint32_t groups = format.size / cache_group;
  std::array<float, max_head_size / cache_group> scales;
  for (uint32_t group = 0; group < groups; ++group)
    scales[group] = format.quantize(vector.data(), group, in_page, start);
  kernels.to_halves(scales.data(), groups, halves.data());
  for (uint32_t group = 0; group < groups; ++group) {
    *reinterpret_cast<Half*>(start + format.scale_at(in_page, group)) = halves[group];
  }
}

CachePages::CachePages(const CacheLayout& layout) : layout_(layout) {
  for (size_t layer = 0; layer < layout.layers.size(); ++layer) layers_.emplace_back(layout.bytes(layer));
}

uint8_t* CachePages::head(size_t layer, Page page, size_t kv_head) const {
  const CacheLayout::Layer& shape = layout_.layers[layer];
  return layers_[layer].data() + page * shape.page_bytes() + kv_head * shape.head.bytes();
}

void CachePages::copy(size_t layer, std::span<const PageCopy> copies) const {
  const CacheLayout::Layer& shape = layout_.layers[layer];
  for (const PageCopy& copy : copies) {
    if (copy.group == shape.group) std::copy_n(head(layer, copy.from, 0), shape.page_bytes(), head(layer, copy.to, 0));
  }
}

}  // namespace hotrow::cpu
