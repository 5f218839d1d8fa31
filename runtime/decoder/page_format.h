#pragma once

#include <cstdint>

#include "runtime/base/shared.h"

// The bytes of one head in one page of the KV cache, which are the same on both devices.
namespace hotrow {

constexpr uint32_t page_tokens = 64;
constexpr uint32_t cache_group = 32;  // elements that share a scale

// The quantised types take 8.5 and 4.5 bits for each element, as llama.cpp's do.
enum class CacheType : uint8_t { f32, f16, q8_0, q4_0 };

// The keys, or the values, of one head in one page:
//
//   codes   [page_tokens, units], or transposed
//   scales  [groups, page_tokens] halves, if it is quantised
//
// A unit is an element. In q4_0 it is a byte, whose signed nibbles are elements i and i + 16 of a group. Before a
// vector is quantised, a Hadamard transform of each block spreads its outliers.
struct VectorFormat {
  CacheType type;
  bool transposed;  // keys are, so that one load scores many positions
  uint32_t size;    // of a head, padded with zeros

  HOTROW_SHARED bool quantized() const { return type == CacheType::q8_0 || type == CacheType::q4_0; }
  HOTROW_SHARED uint32_t units() const { return type == CacheType::q4_0 ? size / 2 : size; }
  HOTROW_SHARED uint32_t unit_bytes() const { return type == CacheType::f32 ? 4 : type == CacheType::f16 ? 2 : 1; }
  HOTROW_SHARED uint32_t hadamard_block() const { return size % 64 == 0 ? 64 : 32; }
  HOTROW_SHARED float hadamard_scale() const { return size % 64 == 0 ? 0.125F : 0.176776695F; }  // makes it orthogonal

  // In bytes from the start.
  HOTROW_SHARED uint32_t code_at(uint32_t position, uint32_t element) const {
    const uint32_t unit = type == CacheType::q4_0 ? element / cache_group * 16 + element % 16 : element;
    return (transposed ? unit * page_tokens + position : position * units() + unit) * unit_bytes();
  }
  HOTROW_SHARED uint32_t scale_at(uint32_t position, uint32_t group) const {
    return page_tokens * units() * unit_bytes() + (group * page_tokens + position) * 2;
  }
  HOTROW_SHARED uint32_t bytes() const { return scale_at(0, quantized() ? size / cache_group : 0); }

  // The level of an element, from the byte at its code_at().
  HOTROW_SHARED int level_of(uint32_t byte, uint32_t element) const {
    if (type == CacheType::q8_0) return static_cast<int8_t>(byte);
    return static_cast<int8_t>(element % cache_group < 16 ? byte << 4 : byte) >> 4;
  }

  // Writes the codes of one group of `vector`, and returns their scale. It is NaN if the group is not finite.
  HOTROW_SHARED float quantize(const float* vector, uint32_t group, uint32_t position, uint8_t* start) const {
    const float* values = vector + group * cache_group;
    float lowest = 0, highest = 0;
    for (uint32_t i = 0; i < cache_group; ++i) {
      lowest = values[i] < lowest ? values[i] : lowest;
      highest = values[i] > highest ? values[i] : highest;
    }
    // The largest element takes the lowest level, which has no positive counterpart.
    const float reach = type == CacheType::q8_0 ? 128 : 8, extreme = highest > -lowest ? highest : lowest;
    const float gain = extreme > 1e-30F || extreme < -1e-30F ? -reach / extreme : 0;
    int levels[cache_group];
    for (uint32_t i = 0; i < cache_group; ++i) {
      const float raised = values[i] * gain + reach + 0.5F;
      levels[i] = static_cast<int>(raised < 2 * reach - 1 ? raised : 2 * reach - 1) - static_cast<int>(reach);
    }
    float product = 0;
    int energy = 0;
    for (uint32_t i = 0; i < cache_group; ++i) {
      product += values[i] * static_cast<float>(levels[i]);
      energy += levels[i] * levels[i];
    }
    uint8_t* codes = start + code_at(position, group * cache_group);
    const uint32_t step = transposed ? page_tokens : 1;
    if (type == CacheType::q8_0) {
      for (uint32_t i = 0; i < cache_group; ++i) codes[i * step] = static_cast<uint8_t>(levels[i]);
    } else {
      for (uint32_t i = 0; i < 16; ++i) codes[i * step] = static_cast<uint8_t>((levels[i] & 15) | levels[i + 16] << 4);
    }
    return product / static_cast<float>(energy > 0 ? energy : 1);  // by least squares
  }
};

// One head's part of a page. The GPU keeps its keys and then its values together.
struct HeadFormat {
  VectorFormat keys;
  VectorFormat values;

  HOTROW_SHARED uint32_t bytes() const { return keys.bytes() + values.bytes(); }
};

}  // namespace hotrow
