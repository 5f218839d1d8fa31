#pragma once

#include "cpu/kernels/vector_common.h"

// Attention over the KV cache. Several queries share each key and value that is read.
namespace hotrow::cpu {
namespace {

template <class V, size_t Queries, size_t Vectors, class Element>
HOTROW_INLINE void score_positions(const Attention<Element>& task, size_t first, size_t stride) {
  const Element* keys = task.keys + first * task.head_size;
  const size_t block_size = key_block * task.head_size;
  typename V::F sums[Queries][Vectors] = {};
  accumulate<V>(
      sums, task.head_size, [&](size_t q, size_t d) { return task.queries[q][d]; },
      [&](size_t d, size_t v) {
        // The next positions' keys follow these. Their blocks are too short for the hardware to prefetch well.
        if (v * V::lanes * sizeof(Element) % 64 == 0)
          __builtin_prefetch(keys + ((task.head_size + d) * Vectors + v) * V::lanes);
        return V::widen(keys + v * V::lanes / key_block * block_size + d * key_block + v * V::lanes % key_block);
      });
  HOTROW_UNROLL
  for (size_t q = 0; q < Queries; ++q) {
    HOTROW_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      V::store(task.scores + q * stride + first + v * V::lanes, sums[q][v] * V::broadcast(task.scale));
    }
  }
}

// Turns query q's scores into unnormalised shares and zeroes the rest of its row. Returns 1 / their sum.
template <class V, class Element>
HOTROW_INLINE float soften(const Attention<Element>& task, size_t q, size_t stride) {
  float* scores = task.scores + q * stride;
  const size_t start = task.starts[q], length = task.lengths[q];
  if (const float slope = task.slopes[q]; slope != 0) {
    for (size_t p = start; p < length; ++p) scores[p] -= slope * static_cast<float>(length - 1 - p);
  }
  const float* sink = task.sinks[q];
  const float best = largest<V>(scores + start, length - start);
  const auto peak = V::broadcast(sink != nullptr && *sink > best ? *sink : best);
  auto total = sink != nullptr ? V::keep(1, exp<V>(V::broadcast(*sink) - peak)) : V::zero();
  const auto lanes_before = [](size_t end, size_t i) { return (1U << (i < end ? smaller(V::lanes, end - i) : 0)) - 1; };
  for (size_t i = 0; i < stride; i += V::lanes) {
    const auto shares = V::keep(lanes_before(length, i) & ~lanes_before(start, i), exp<V>(V::load(scores + i) - peak));
    V::store(scores + i, shares);
    total += shares;
  }
  return 1 / V::sum(total);
}

template <class V, size_t Queries, size_t Vectors, class Element>
HOTROW_INLINE void mix_values(const Attention<Element>& task, size_t first, size_t stride, const float* normalisers) {
  typename V::F sums[Queries][Vectors] = {};
  accumulate<V>(
      sums, task.lengths[Queries - 1], [&](size_t q, size_t p) { return task.scores[q * stride + p]; },
      [&](size_t p, size_t v) { return V::widen(task.values + p * task.value_stride + first + v * V::lanes); });
  HOTROW_UNROLL
  for (size_t q = 0; q < Queries; ++q) {
    HOTROW_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      const size_t d = first + v * V::lanes;
      V::store(task.outputs[q] + d, sums[q][v] * V::broadcast(normalisers[q]), smaller(V::lanes, task.head_size - d));
    }
  }
}

template <class V, size_t Queries, class Element>
void attend_with(const Attention<Element>& shared) {
  const Attention<Element> task = shared;  // a local copy, which stores cannot alias
  constexpr size_t vectors = V::registers > 16 || Queries <= 2 ? 4 : 2, wide = vectors * V::lanes;
  const size_t stride = (task.lengths[Queries - 1] + key_block - 1) / key_block * key_block;
  size_t position = 0;
  for (; position + wide <= stride; position += wide) score_positions<V, Queries, vectors>(task, position, stride);
  for (; position < stride; position += key_block) {
    score_positions<V, Queries, key_block / V::lanes>(task, position, stride);
  }
  float normalisers[Queries];
  for (size_t q = 0; q < Queries; ++q) normalisers[q] = soften<V>(task, q, stride);
  size_t d = 0;
  for (; d + wide <= task.head_size; d += wide) mix_values<V, Queries, vectors>(task, d, stride, normalisers);
  for (; d < task.head_size; d += V::lanes) mix_values<V, Queries, 1>(task, d, stride, normalisers);
}

template <class V, class Element>
void attend(const Attention<Element>& task) {
  constexpr void (*by_count[max_queries])(const Attention<Element>&) = {attend_with<V, 1>, attend_with<V, 2>,
                                                                        attend_with<V, 3>, attend_with<V, 4>};
  by_count[task.count - 1](task);
}

}  // namespace
}  // namespace hotrow::cpu
