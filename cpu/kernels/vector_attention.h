#pragma once

#include "cpu/kernels/vector_common.h"

// Attention over the KV cache. Several queries share each key and value that is read.
namespace hotrow::cpu {
namespace {

template <class V, size_t Queries>
constexpr size_t attention_vectors = V::registers > 16 || Queries <= 2 ? 4 : 2;

// V::lanes consecutive units, unscaled. `element` is that of the first, and picks a byte's nibble.
template <class V, CacheType Type>
HOTROW_INLINE typename V::F load_cached(const uint8_t* codes, size_t element) {
  if constexpr (Type == CacheType::f32) return V::widen(reinterpret_cast<const float*>(codes));
  if constexpr (Type == CacheType::f16) return V::widen(reinterpret_cast<const Half*>(codes));
  if constexpr (Type == CacheType::q8_0) return V::to_floats(V::widen_signed(codes));
  return V::to_floats(V::signed_nibbles(V::widen_signed(codes), element % cache_group >= 16));
}

// Pages lie apart, so the hardware cannot guess the next one.
HOTROW_INLINE void prefetch_scales(const VectorFormat& format, const uint8_t* later) {
  for (size_t byte = format.scale_at(0, 0); byte < format.bytes(); byte += 64) __builtin_prefetch(later + byte);
}

// scores[query, position] of one page. Meanwhile it prefetches as many bytes from `later`.
template <class V, CacheType Type, size_t Queries>
HOTROW_INLINE void score_page(const Attention& task, const uint8_t* keys, const uint8_t* later, float* scores) {
  constexpr size_t vectors = attention_vectors<V, Queries>;
  const VectorFormat format{.type = Type, .transposed = true, .size = task.format.keys.size};
  const size_t unit = format.unit_bytes(), group = format.quantized() ? cache_group : format.size;
  prefetch_scales(format, later);
  for (size_t position = 0; position < page_tokens; position += vectors * V::lanes) {
    for (size_t first = 0; first < format.size; first += group) {
      typename V::F sums[Queries][vectors] = {};
      const auto add_elements = [&](size_t element, size_t count) __attribute__((always_inline)) {
        const uint8_t* codes = keys + format.code_at(position, first + element);
        accumulate<V>(
            sums, count, [&](size_t q, size_t i) { return task.queries[q][first + element + i]; },
            [&](size_t i, size_t v) {
              if ((Type != CacheType::q4_0 || element == 0) && v * V::lanes * unit % 64 == 0) {
                __builtin_prefetch(later + (codes - keys) + (i * page_tokens + v * V::lanes) * unit);
              }
              return load_cached<V, Type>(codes + (i * page_tokens + v * V::lanes) * unit, element);
            });
      };
      if constexpr (Type == CacheType::q4_0) {
        add_elements(0, 16);
        add_elements(16, 16);
      } else {
        add_elements(0, group);
      }
      const auto* scales = reinterpret_cast<const Half*>(keys + format.scale_at(position, first / cache_group));
      HOTROW_UNROLL
      for (size_t v = 0; v < vectors; ++v) {
        const auto scale = format.quantized() ? V::widen(scales + v * V::lanes) : V::broadcast(1);
        HOTROW_UNROLL
        for (size_t q = 0; q < Queries; ++q) {
          float* score = scores + q * span_tokens + position + v * V::lanes;
          V::store(score, first == 0 ? sums[q][v] * scale : V::fma(sums[q][v], scale, V::load(score)));
        }
      }
    }
  }
}

// Adds to scores[query, position] the latent queries' dot products with a page's first `count` values. It may go a few
// positions further, whose scores are never used.
template <class V, CacheType Type, size_t Queries>
HOTROW_INLINE void score_latents(const Attention& task, const uint8_t* values, size_t count, float* scores) {
  constexpr size_t together = V::registers > 16 ? 4 : 2;
  const VectorFormat format{.type = Type, .transposed = false, .size = task.format.values.size};
  for (size_t first = 0; first < count; first += together) {
    typename V::F sums[Queries][together] = {};
    for (size_t d = 0; d < format.size; d += V::lanes) {
      typename V::F loaded[together];
      HOTROW_UNROLL
      for (size_t p = 0; p < together; ++p) {
        const uint8_t* codes = values + format.code_at(first + p, d);
        __builtin_prefetch(codes + format.code_at(2 * together, 0));
        loaded[p] = load_cached<V, Type>(codes, d);
        if (format.quantized()) {
          loaded[p] *= V::broadcast(
              _cvtsh_ss(*reinterpret_cast<const uint16_t*>(values + format.scale_at(first + p, d / cache_group))));
        }
      }
      HOTROW_UNROLL
      for (size_t q = 0; q < Queries; ++q) {
        const auto query = V::load(task.latent_queries[q] + d);
        HOTROW_UNROLL
        for (size_t p = 0; p < together; ++p) sums[q][p] = V::fma(query, loaded[p], sums[q][p]);
      }
    }
    HOTROW_UNROLL
    for (size_t q = 0; q < Queries; ++q) {
      HOTROW_UNROLL
      for (size_t p = 0; p < together; ++p) scores[q * span_tokens + first + p] += V::sum(sums[q][p]);
    }
  }
}

// Turns query q's scores into its weights, which are zero where it does not see, and rescales its running softmax.
template <class V>
HOTROW_INLINE void update_softmax(const Attention& task, size_t q, size_t positions, float* scores) {
  const size_t start = task.starts[q], end = task.ends[q];
  if (const float slope = task.slopes[q]; slope != 0) {
    for (size_t p = start; p < end; ++p) scores[p] -= slope * static_cast<float>(task.positions[q] - p);
  }
  RunningSoftmax& softmax = *task.softmaxes[q];
  const float best = largest<V>(scores + start, end - start), peak = softmax.peak > best ? softmax.peak : best;
  const auto lanes_before = [](size_t limit, size_t i) {
    return (1U << (i < limit ? smaller(V::lanes, limit - i) : 0)) - 1;
  };
  auto total = V::zero();
  for (size_t i = 0; i < positions; i += V::lanes) {
    auto weights = exp<V>(V::load(scores + i) - V::broadcast(peak));
    if (i < start || i + V::lanes > end) weights = V::keep(lanes_before(end, i) & ~lanes_before(start, i), weights);
    V::store(scores + i, weights);
    total += weights;
  }
  if (peak != softmax.peak) {
    const float kept = __builtin_expf(softmax.peak - peak);
    for (size_t d = 0; d < task.format.values.size; d += V::lanes) {
      V::store(softmax.mix + d, V::load(softmax.mix + d) * V::broadcast(kept));
    }
    softmax.total *= kept;
    softmax.peak = peak;
  }
  softmax.total += V::sum(total);
}

// Adds the weighted values of a page's first `count` positions, for Vectors of their elements from `first` on.
template <class V, CacheType Type, size_t Queries, size_t Vectors>
HOTROW_INLINE void mix_elements(const Attention& task, const uint8_t* values, const uint8_t* later, size_t count,
                                size_t first, const float* weights) {
  const VectorFormat format{.type = Type, .transposed = false, .size = task.format.values.size};
  constexpr size_t groups = (Vectors * V::lanes + cache_group - 1) / cache_group;
  alignas(64) float scaled[groups][Queries][page_tokens];  // the weights times each group's scales
  for (size_t g = 0; format.quantized() && g < groups; ++g) {
    const auto* scales = reinterpret_cast<const Half*>(values + format.scale_at(0, first / cache_group + g));
    for (size_t p = 0; p < count; p += V::lanes) {
      HOTROW_UNROLL
      for (size_t q = 0; q < Queries; ++q) {
        V::store(scaled[g][q] + p, V::load(weights + q * span_tokens + p) * V::widen(scales + p));
      }
    }
  }
  typename V::F sums[Queries][Vectors];
  HOTROW_UNROLL
  for (size_t q = 0; q < Queries; ++q) {
    HOTROW_UNROLL
    for (size_t v = 0; v < Vectors; ++v) sums[q][v] = V::load(task.softmaxes[q]->mix + first + v * V::lanes);
  }
  const size_t row_bytes = format.code_at(1, 0), start = format.code_at(0, first);
  const size_t in_group = Vectors * V::lanes < cache_group ? first % cache_group : 0;
  for (size_t p = 0; p < count; ++p) {
    typename V::F loaded[Vectors];
    HOTROW_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      const size_t at = p * row_bytes + start + format.code_at(0, v * V::lanes);
      if (v == 0 || (!format.quantized() && format.code_at(0, v * V::lanes) % 64 == 0)) __builtin_prefetch(later + at);
      loaded[v] = load_cached<V, Type>(values + at, in_group + v * V::lanes);
    }
    HOTROW_UNROLL
    for (size_t q = 0; q < Queries; ++q) {
      HOTROW_UNROLL
      for (size_t v = 0; v < Vectors; ++v) {
        const float weight =
            format.quantized() ? scaled[v * V::lanes / cache_group][q][p] : weights[q * span_tokens + p];
        sums[q][v] = V::fma(V::broadcast(weight), loaded[v], sums[q][v]);
      }
    }
  }
  HOTROW_UNROLL
  for (size_t q = 0; q < Queries; ++q) {
    HOTROW_UNROLL
    for (size_t v = 0; v < Vectors; ++v) V::store(task.softmaxes[q]->mix + first + v * V::lanes, sums[q][v]);
  }
}

template <class V, CacheType Type, size_t Queries>
void score_pages(const Attention& shared, size_t pages, float* scores) {
  const Attention task = shared;  // a local copy, which stores cannot alias
  for (size_t page = 0; page < pages; ++page) {
    const uint8_t* later = page + 1 < pages ? task.keys[page + 1] : task.values[0];
    score_page<V, Type, Queries>(task, task.keys[page], later, scores + page * page_tokens);
  }
}

template <class V, CacheType Type, size_t Queries>
void score_latent_pages(const Attention& shared, size_t pages, float* scores) {
  const Attention task = shared;
  for (size_t page = 0; page < pages; ++page) {
    const size_t count = smaller(page_tokens, task.ends[Queries - 1] - page * page_tokens);
    score_latents<V, Type, Queries>(task, task.values[page], count, scores + page * page_tokens);
  }
}

template <class V, CacheType Type, size_t Queries>
void mix_pages(const Attention& shared, size_t pages, float* weights) {
  const Attention task = shared;
  constexpr size_t wide = attention_vectors<V, Queries>, narrow = 16 / V::lanes;
  const size_t size = task.format.values.size;
  for (size_t page = 0; page < pages; ++page) {
    const uint8_t* values = task.values[page];
    const uint8_t* later = page + 1 < pages ? task.values[page + 1] : task.keys[pages];
    const size_t count = smaller(page_tokens, task.ends[Queries - 1] - page * page_tokens);
    const float* of_page = weights + page * page_tokens;
    prefetch_scales(task.format.values, later);
    size_t d = 0;
    for (; d + wide * V::lanes <= size; d += wide * V::lanes) {
      mix_elements<V, Type, Queries, wide>(task, values, later, count, d, of_page);
    }
    for (; d < size; d += 16) mix_elements<V, Type, Queries, narrow>(task, values, later, count, d, of_page);
  }
}

template <class V, size_t Queries>
void attend_with(const Attention& task) {
  using enum CacheType;
  using Pass = void (*)(const Attention&, size_t, float*);
  constexpr Pass score[] = {score_pages<V, f32, Queries>, score_pages<V, f16, Queries>, score_pages<V, q8_0, Queries>,
                            score_pages<V, q4_0, Queries>};
  constexpr Pass add_latents[] = {score_latent_pages<V, f32, Queries>, score_latent_pages<V, f16, Queries>,
                                  score_latent_pages<V, q8_0, Queries>, score_latent_pages<V, q4_0, Queries>};
  constexpr Pass mix[] = {mix_pages<V, f32, Queries>, mix_pages<V, f16, Queries>, mix_pages<V, q8_0, Queries>,
                          mix_pages<V, q4_0, Queries>};
  alignas(64) float scores[Queries * span_tokens];
  const size_t end = task.ends[Queries - 1], pages = (end + page_tokens - 1) / page_tokens;
  score[static_cast<size_t>(task.format.keys.type)](task, pages, scores);
  if (task.latent_queries[0] != nullptr) add_latents[static_cast<size_t>(task.format.values.type)](task, pages, scores);
  for (size_t q = 0; q < Queries; ++q) update_softmax<V>(task, q, end, scores + q * span_tokens);
  mix[static_cast<size_t>(task.format.values.type)](task, pages, scores);
}

template <class V>
void attend(const Attention& task) {
  constexpr void (*by_count[max_queries])(const Attention&) = {attend_with<V, 1>, attend_with<V, 2>, attend_with<V, 3>,
                                                               attend_with<V, 4>};
  by_count[task.count - 1](task);
}

template <class V>
void rotate_head(const VectorFormat& format, float* head) {
  const size_t size = format.size;
  for (size_t i = 0; i < size; i += V::lanes) {
    V::store(head + i, V::hadamard(V::load(head + i) * V::broadcast(format.hadamard_scale())));
  }
  for (size_t stride = V::lanes; stride < format.hadamard_block(); stride *= 2) {
    for (size_t i = 0; i < size; i += V::lanes) {
      if ((i & stride) != 0) continue;
      const auto low = V::load(head + i), high = V::load(head + i + stride);
      V::store(head + i, low + high);
      V::store(head + i + stride, low - high);
    }
  }
}

}  // namespace
}  // namespace hotrow::cpu
