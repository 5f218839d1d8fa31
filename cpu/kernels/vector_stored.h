#pragma once

#include "cpu/kernels/vector_blocks.h"
#include "cpu/kernels/vector_codebooks.h"
#include "cpu/kernels/vector_panels.h"

// The kernels of stored.h. Only reading a chunk depends on the type; the arithmetic has a few forms, by the size of a
// group and of a level.
namespace hotrow::cpu {
namespace {

template <class V, WeightType Type>
using ChunkOf = std::conditional_t<format_of(Type).levels == Levels::codebook, CodebookChunk<V, Type>, Chunk<V, Type>>;

template <size_t Bytes>
HOTROW_INLINE void prefetch(const std::byte* from) {
  HOTROW_UNROLL
  for (size_t line = 0; line < Bytes; line += 64) __builtin_prefetch(from + line);
}

struct ChunkPlace {
  const std::byte* data;
  size_t left;             // the row's weights from there on
  const std::byte* ahead;  // what to prefetch meanwhile
};

// Calls visit(i, chunk, weights) with the chunk at locate(i), for each i below `count`.
template <class V, WeightType Type, class Locate, class Visit>
HOTROW_INLINE void for_each_chunk(size_t count, Locate locate, Visit visit) {
  constexpr size_t bytes = ChunkOf<V, Type>::bytes;
  if constexpr (format_of(Type).levels == Levels::codebook) {
    constexpr size_t together = 8;
    FoundEntries<V, Type> found[together];
    for (size_t first = 0; first < count; first += together) {
      const size_t end = smaller(first + together, count);
      for (size_t i = first; i < end; ++i) found[i - first].find(locate(i).data);
      for (size_t i = first; i < end; ++i) {
        const ChunkPlace place = locate(i);
        prefetch<bytes>(place.ahead);
        visit(i, CodebookChunk<V, Type>(place.data, found[i - first]), chunk_weights);
      }
    }
  } else {
    for (size_t i = 0; i < count; ++i) {
      const ChunkPlace place = locate(i);
      prefetch<bytes>(place.ahead);
      if constexpr (format_of(Type).weights < chunk_weights) {
        if (place.left < chunk_weights) [[unlikely]] {
          visit(i, Chunk<V, Type, true>(place.data, place.left), place.left);
          continue;
        }
      }
      visit(i, Chunk<V, Type>(place.data, chunk_weights), chunk_weights);
    }
  }
}

// Calls visit.template operator()<Type>() for a quantised type.
template <class Visit>
HOTROW_INLINE void visit_type(WeightType type, Visit visit) {
  switch (type) {
#define HOTROW_CASE(name) \
  case WeightType::name:  \
    return visit.template operator()<WeightType::name>();
    HOTROW_BLOCK_TYPES(HOTROW_CASE)
#undef HOTROW_CASE
    default:
      __builtin_trap();
  }
}

HOTROW_INLINE const std::byte* row_at(const StoredRows& rows, size_t i) {
  return rows.data + (rows.list != nullptr ? rows.list[i] : i) * rows.row_bytes;
}

// What to prefetch in step with reading row i.
HOTROW_INLINE const std::byte* ahead_of(const StoredRows& rows, size_t i, size_t rows_ahead) {
  return rows.list != nullptr ? row_at(rows, smaller(i + rows_ahead, rows.count - 1))
                              : row_at(rows, i) + prefetch_bytes;
}

template <class V>
void quantize_input(const float* x, size_t count, InputChunk* out) {
  constexpr size_t vectors = 32 / V::lanes;
  for (size_t first = 0; first < (count + chunk_weights - 1) / chunk_weights * chunk_weights; first += 32) {
    InputChunk& chunk = out[first / chunk_weights];
    const size_t group = first % chunk_weights / 32;
    typename V::F values[vectors];
    auto peak = V::zero(), zero = V::zero();  // unless there is a NaN, which max would drop
    HOTROW_UNROLL
    for (size_t v = 0; v < vectors; ++v) {
      values[v] = first < count ? V::load(x + first + v * V::lanes) : V::zero();
      peak = V::max(peak, V::abs(values[v]));
      zero = V::fma(values[v], V::zero(), zero);
    }
    const float size = V::largest(peak) + (V::not_below(V::abs(zero), V::broadcast(1)) != 0 ? __builtin_nanf("") : 0);
    const auto inverse = V::broadcast(127 / (size > 1e-30F ? size : 1e-30F));
    HOTROW_UNROLL
    for (size_t v = 0; v < vectors; ++v)
      V::store_as_bytes(chunk.values + 32 * group + v * V::lanes, V::round(values[v] * inverse));
    chunk.scales[group] = size / 127;
  }
  for (InputChunk* chunk = out; chunk < out + (count + chunk_weights - 1) / chunk_weights; ++chunk) {
    for (size_t run = 0; run < 16; ++run) {
      const __m128i bytes = _mm_load_si128(reinterpret_cast<const __m128i*>(chunk->values) + run);
      const __m128i halves = _mm_sad_epu8(bytes ^ _mm_set1_epi8(-128), _mm_setzero_si128());
      const int total = _mm_cvtsi128_si32(halves) + _mm_extract_epi32(halves, 2) - 16 * 128;
      chunk->sums[run] = static_cast<int16_t>(total);
      chunk->short_scales[run] = chunk->scales[run / 2];
      chunk->short_totals[run] = chunk->short_scales[run] * static_cast<float>(total);
    }
    for (size_t g = 0; g < 8; ++g) chunk->totals[g] = chunk->short_totals[2 * g] + chunk->short_totals[2 * g + 1];
  }
}

template <class V, size_t Uses>
struct RowSums {
  static constexpr size_t chains = Uses == 1 ? 2 : 1;  // one token alone would wait for each FMA
  typename V::F products[Uses][chains] = {};
  __m256 shifts[Uses] = {};
};

template <class V, size_t Uses, class C>
HOTROW_INLINE void add_chunk(const C& chunk, size_t weights, const InputChunk* const (&inputs)[Uses], size_t index,
                             RowSums<V, Uses>& sums) {
  constexpr bool is_short = C::format.group == 16;
  const GroupScales<C::groups> stored = chunk.scales();
  __m256 scales[Uses][C::groups / 8];
  HOTROW_UNROLL
  for (size_t u = 0; u < Uses; ++u) {
    const InputChunk& input = inputs[u][index];
    HOTROW_UNROLL
    for (size_t i = 0; i < C::groups / 8; ++i) {
      scales[u][i] = stored.scales[i] * _mm256_load_ps(is_short ? input.short_scales + 8 * i : input.scales);
      sums.shifts[u] = _mm256_fmadd_ps(
          stored.shifts[i], _mm256_load_ps(is_short ? input.short_totals + 8 * i : input.totals), sums.shifts[u]);
    }
  }
  HOTROW_UNROLL
  for (size_t v = 0; v < C::vectors; ++v) {
    if (v * C::vector_weights >= weights) break;
    const auto levels = chunk.levels(v);
    const size_t group = v * C::vector_weights / C::format.group;
    HOTROW_UNROLL
    for (size_t u = 0; u < Uses; ++u) {
      const auto x = V::load_ints(inputs[u][index].values + v * C::vector_weights, V::lanes);
      const auto dots = V::template end_run<C::bits>(V::template add_to_run<C::bits>(V::broadcast_int(0), levels, x));
      auto& sum = sums.products[u][v % sums.chains];
      sum = V::fma(V::to_floats(dots), V::template spread<C::format.group>(scales[u][group / 8], group % 8), sum);
    }
  }
}

// With fewer than Uses tokens, the last is repeated.
template <class V, WeightType Type, size_t Uses>
[[gnu::noinline]] void dot_blocks_of(const StoredRows rows, const InputChunk* const* given, float* const* outputs,
                                     size_t uses) {
  constexpr size_t bytes = ChunkOf<V, Type>::bytes;
  const InputChunk* inputs[Uses];
  for (size_t u = 0; u < Uses; ++u) inputs[u] = given[smaller(u, uses - 1)];
  const size_t rows_ahead = 1 + prefetch_bytes / rows.row_bytes;
  for (size_t i = 0; i < rows.count; ++i) {
    const std::byte *row = row_at(rows, i), *ahead = ahead_of(rows, i, rows_ahead);
    RowSums<V, Uses> sums;
    for_each_chunk<V, Type>(
        (rows.inputs + chunk_weights - 1) / chunk_weights,
        [&](size_t index) {
          return ChunkPlace{row + index * bytes, rows.inputs - index * chunk_weights, ahead + index * bytes};
        },
        [&](size_t index, const auto& chunk, size_t weights)
            __attribute__((always_inline)) { add_chunk<V>(chunk, weights, inputs, index, sums); });
    HOTROW_UNROLL
    for (size_t u = 0; u < Uses; ++u) {
      auto total = sums.products[u][0] + V::from_eight(sums.shifts[u]);
      if constexpr (sums.chains > 1) total += sums.products[u][1];
      if (u < uses) outputs[u][i] = V::sum(total);
    }
  }
}

template <class V>
void dot_blocks(const StoredRows& rows, const InputChunk* const* inputs, float* const* outputs, size_t uses) {
  visit_type(rows.type, [&]<WeightType Type>() {
    if (uses > 2) return dot_blocks_of<V, Type, max_dot_uses>(rows, inputs, outputs, uses);
    if (uses == 2) return dot_blocks_of<V, Type, 2>(rows, inputs, outputs, uses);
    dot_blocks_of<V, Type, 1>(rows, inputs, outputs, uses);
  });
}

// Calls step(row, first, count, weights) for each vector of each row of a float type, and finish(row) after a row.
template <class V, class Step, class Finish>
HOTROW_INLINE void for_each_float_vector(const StoredRows rows, Step step, Finish finish) {
  const auto run = [&]<class Weight>(Weight) __attribute__((always_inline)) {
    const size_t rows_ahead = 1 + prefetch_bytes / rows.row_bytes;
    for (size_t i = 0; i < rows.count; ++i) {
      const std::byte *row = row_at(rows, i), *ahead = ahead_of(rows, i, rows_ahead);
      for_each_vector<V>(
          rows.inputs, [&](size_t k, size_t count) __attribute__((always_inline)) {
            __builtin_prefetch(ahead + k * sizeof(Weight));
            step(i, k, count, widen_first<V>(reinterpret_cast<const Weight*>(row + k * sizeof(Weight)), count));
          });
      finish(i);
    }
  };
  if (rows.type == WeightType::f32) return run(float());
  if (rows.type == WeightType::f16) return run(Half());
  if (rows.type == WeightType::f8_e4m3) return run(Fp8());
  run(BFloat());
}

template <class V>
void dot_floats(const StoredRows& rows, const float* x, float* out) {
  auto sum = V::zero(), other = V::zero();  // they take turns, so that neither waits for its last FMA
  for_each_float_vector<V>(
      rows,
      [&](size_t, size_t k, size_t count, typename V::F weights) {
        const auto next = V::fma(weights, V::load(x + k, count), other);
        other = sum;
        sum = next;
      },
      [&](size_t i) {
        out[i] = V::sum(sum + other);
        sum = other = V::zero();
      });
}

template <class V, WeightType Type>
[[gnu::noinline]] void unpack_chunks_of(const StoredRows rows, size_t index, LevelChunk* out) {
  constexpr size_t bytes = ChunkOf<V, Type>::bytes;
  for_each_chunk<V, Type>(
      rows.count,
      [&](size_t i) {
        const std::byte* data = row_at(rows, i) + index * bytes;
        return ChunkPlace{data, rows.inputs - index * chunk_weights, data + 2 * bytes};
      },
      [&]<class C>(size_t i, const C& chunk, size_t /*weights*/) __attribute__((always_inline)) {
        const GroupScales<C::groups> stored = chunk.scales();
        HOTROW_UNROLL
        for (size_t v = 0; v < C::vectors; ++v)
          V::store_ints(out[i].levels + v * C::vector_weights, chunk.levels(v), V::lanes);
        for (size_t g = 0; g < C::groups / 8; ++g) {
          _mm256_store_ps(out[i].scales + 8 * g, stored.scales[g]);
          _mm256_store_ps(out[i].shifts + 8 * g, stored.shifts[g]);
        }
      });
}

template <class V>
void unpack_chunks(const StoredRows& rows, size_t chunk, LevelChunk* out) {
  visit_type(rows.type, [&]<WeightType Type>() { unpack_chunks_of<V, Type>(rows, chunk, out); });
}

// sums[weights] += `Rows` unpacked rows times their coefficients.
template <class V, size_t Rows>
HOTROW_INLINE void add_levels(LevelChunk* rows, const float* coefficients, size_t group, size_t weights, float* sums) {
  alignas(64) float shifts[16];
  for (size_t g = 0; g < chunk_weights / group; g += 8) {
    __m256 shift = _mm256_setzero_ps();
    HOTROW_UNROLL
    for (size_t r = 0; r < Rows; ++r) {
      _mm256_store_ps(rows[r].scales + g, _mm256_load_ps(rows[r].scales + g) * coefficients[r]);
      shift += _mm256_load_ps(rows[r].shifts + g) * coefficients[r];
    }
    _mm256_store_ps(shifts + g, shift);
  }
  const int group_bits = __builtin_ctzl(group);
  for (size_t k = 0; k < weights; k += V::lanes) {
    auto sum = V::load(sums + k) + V::broadcast(shifts[k >> group_bits]);
    HOTROW_UNROLL
    for (size_t r = 0; r < Rows; ++r) {
      sum = V::fma(V::widen_levels(rows[r].levels + k), V::broadcast(rows[r].scales[k >> group_bits]), sum);
    }
    V::store(sums + k, sum);
  }
}

template <class V>
void add_rows(const StoredRows& rows, const float* coefficients, float* sums) {
  if (is_float(rows.type)) {
    return for_each_float_vector<V>(
        rows,
        [&](size_t i, size_t k, size_t count, typename V::F weights) {
          V::store(sums + k, V::fma(weights, V::broadcast(coefficients[i]), V::load(sums + k, count)), count);
        },
        [](size_t) {});
  }
  constexpr size_t together = 4;
  const BlockFormat format = format_of(rows.type);
  const size_t chunk_bytes = chunk_weights / format.weights * format.bytes;
  for (size_t first = 0; first < rows.count; first += together) {
    uint32_t list[together];  // rows past the end repeat the last, times zero
    float factors[together];
    for (size_t r = 0; r < together; ++r) {
      const size_t i = smaller(first + r, rows.count - 1);
      list[r] = rows.list != nullptr ? rows.list[i] : static_cast<uint32_t>(i);
      factors[r] = first + r < rows.count ? coefficients[i] : 0;
    }
    for (size_t chunk = 0; chunk * chunk_weights < rows.inputs; ++chunk) {
      for (size_t i = first + together; i < smaller(first + 2 * together, rows.count); ++i) {
        for (size_t line = 0; line < chunk_bytes; line += 64)
          __builtin_prefetch(row_at(rows, i) + chunk * chunk_bytes + line);
      }
      LevelChunk levels[together];
      unpack_chunks<V>({rows.data, rows.type, rows.inputs, rows.row_bytes, together, list}, chunk, levels);
      add_levels<V, together>(levels, factors, format.group,
                              smaller(chunk_weights, rows.inputs - chunk * chunk_weights),
                              sums + chunk * chunk_weights);
    }
  }
}

template <class V>
void multiply_panels(WeightType type, const LevelChunk* rows, size_t row_count, size_t weights,
                     const InputPanel* panels, size_t panel_count, float* sums) {
  visit_type(type, [&]<WeightType Type>() {
    using C = ChunkOf<V, Type>;
    static_assert((C::offset & (C::offset - 1)) == 0, "the GEMM multiplies by the offset with a shift");
    constexpr uint32_t bits = V::vnni ? 8 : C::bits < 4 ? 4 : C::bits;  // sizes that take the same instructions
    constexpr GemmForm form{
        .group = C::format.group, .bits = bits, .shifts = C::format.shifts, .offset = C::offset > 0};
    const GemmBlock all{.rows = rows,
                        .weights = weights,
                        .offset_bit = form.offset ? __builtin_ctz(C::offset) : 0,
                        .panels = panels,
                        .sums = sums,
                        .stride = row_count * panel_tokens};
    multiply_blocks<V, form, V::block_panels>(all, row_count, panel_count);
  });
}

template <class V>
constexpr StoredKernels vector_stored_kernels() {
  return {quantize_input<V>, dot_blocks<V>, dot_floats<V>, add_rows<V>, unpack_chunks<V>, multiply_panels<V>};
}

}  // namespace
}  // namespace hotrow::cpu
