#pragma once

#include "cpu/kernels/vector_common.h"

// Rotation, the product with source weights, and the elementwise steps.
namespace hotrow::cpu {
namespace {

// Two Hadamard stages at once, over four vectors `stride` apart.
template <class V, class Load>
HOTROW_INLINE void butterfly4(float* at, size_t stride, Load load) {
  const auto a = load(at), b = load(at + stride), c = load(at + 2 * stride), d = load(at + 3 * stride);
  V::store(at, (a + b) + (c + d));
  V::store(at + stride, (a - b) + (c - d));
  V::store(at + 2 * stride, (a + b) - (c + d));
  V::store(at + 3 * stride, (a - b) - (c - d));
}

template <class V>
HOTROW_INLINE void hadamard(float* values, size_t size) {
  for (size_t i = 0; i < size; i += 4 * V::lanes) {
    butterfly4<V>(values + i, V::lanes, [](const float* at) { return V::hadamard(V::load(at)); });
  }
  size_t stride = 4 * V::lanes;
  for (; 4 * stride <= size; stride *= 4) {
    for (size_t start = 0; start < size; start += 4 * stride) {
      for (size_t i = start; i < start + stride; i += V::lanes) {
        butterfly4<V>(values + i, stride, [](const float* at) { return V::load(at); });
      }
    }
  }
  for (size_t i = 0; stride < size && i < stride; i += V::lanes) {
    const auto low = V::load(values + i), high = V::load(values + i + stride);
    V::store(values + i, low + high);
    V::store(values + i + stride, low - high);
  }
}

template <class V>
void hadamard_blocks(float* values, size_t blocks, size_t block) {
  for (size_t b = 0; b < blocks; ++b) hadamard<V>(values + b * block, block);
}

// Two vectors of each block of `Pairs` pairs.
template <class V, size_t Pairs>
HOTROW_INLINE void mix_pairs(const Rotation& rotation, size_t first_pair, const float* values, float* out) {
  const size_t block = rotation.block, pairs = rotation.pairs();
  typename V::F cosines[Pairs][2] = {}, sines[Pairs][2] = {};
  for (size_t from = 0; from < pairs; ++from) {
    const Rotation::PairWeights* weights = rotation.pair_mixer + first_pair * pairs + from;
    HOTROW_UNROLL
    for (size_t v = 0; v < 2; ++v) {
      const auto own = V::load(values + from * block + v * V::lanes);
      const auto mirrored = V::load(values + rotation.mirror(from) * block + v * V::lanes);
      HOTROW_UNROLL
      for (size_t p = 0; p < Pairs; ++p) {
        cosines[p][v] = V::fma(V::broadcast(weights[p * pairs].of_sum), own + mirrored, cosines[p][v]);
        sines[p][v] = V::fma(V::broadcast(weights[p * pairs].of_difference), own - mirrored, sines[p][v]);
      }
    }
  }
  HOTROW_UNROLL
  for (size_t p = 0; p < Pairs; ++p) {
    HOTROW_UNROLL
    for (size_t v = 0; v < 2; ++v) {
      V::store(out + (first_pair + p) * block + v * V::lanes, cosines[p][v] + sines[p][v]);
      V::store(out + rotation.mirror(first_pair + p) * block + v * V::lanes, cosines[p][v] - sines[p][v]);
    }
  }
}

template <class V>
void mix_blocks(const Rotation& shared, const float* values, IndexRange pairs, IndexRange columns, float* out) {
  const Rotation rotation = shared;  // a local copy, which stores cannot alias
  if (rotation.blocks == 1) {
    const auto weight = V::broadcast(rotation.mixer[0]);
    for (size_t i = columns.first; pairs.first < pairs.end && i < columns.end; i += V::lanes)
      V::store(out + i, V::load(values + i) * weight);
    return;
  }
  constexpr size_t most_pairs = V::registers / 8;
  for (size_t i = columns.first; i < columns.end; i += 2 * V::lanes) {
    size_t pair = pairs.first;
    for (; pair + most_pairs <= pairs.end; pair += most_pairs)
      mix_pairs<V, most_pairs>(rotation, pair, values + i, out + i);
    for (; pair < pairs.end; ++pair) mix_pairs<V, 1>(rotation, pair, values + i, out + i);
  }
}

template <class V>
void finish(const Finish& shared, const float* x, float* out) {
  const Finish task = shared;  // a local copy, which stores cannot alias
  constexpr size_t vectors = codes::unit / V::lanes;
  for (size_t first = 0; first < task.length; first += codes::unit) {
    typename V::F sums[vectors];
    HOTROW_UNROLL
    for (size_t v = 0; v < vectors; ++v) {
      const size_t n = first + v * V::lanes;
      sums[v] = V::fma(V::load(task.rotated + n), V::widen(task.scale + n), V::load(task.offset + n));
    }
    for (size_t r = 0; r < task.exact_rows; ++r) {
      const auto input = V::broadcast(x[task.exact_input[r]]);
      HOTROW_UNROLL
      for (size_t v = 0; v < vectors; ++v) {
        sums[v] = V::fma(input, V::widen(task.exact + r * task.exact_stride + first + v * V::lanes), sums[v]);
      }
    }
    HOTROW_UNROLL
    for (size_t v = 0; v < vectors; ++v) V::store(out + first + v * V::lanes, sums[v]);
  }
}

// One register block of the dense product. Past the last row or use it repeats the last, and stores nothing.
template <class V, class Weight, size_t Rows, size_t Uses>
HOTROW_INLINE void dense_block(const DenseMatrix& matrix, size_t first_row, const MatrixUse* uses, size_t use_count,
                               size_t first_output) {
  const std::byte* rows[Rows];
  const float* inputs[Uses];
  for (size_t r = 0; r < Rows; ++r) {
    rows[r] = matrix.data + smaller(first_row + r, matrix.outputs - 1) * matrix.inputs * sizeof(Weight);
  }
  for (size_t u = 0; u < Uses; ++u) inputs[u] = uses[smaller(u, use_count - 1)].input;
  typename V::F sums[Rows][Uses] = {};
  for_each_vector<V>(
      matrix.inputs, [&](size_t first, size_t count) __attribute__((always_inline)) {
        typename V::F x[Uses];
        HOTROW_UNROLL
        for (size_t u = 0; u < Uses; ++u) x[u] = V::load(inputs[u] + first, count);
        HOTROW_UNROLL
        for (size_t r = 0; r < Rows; ++r) {
          const auto weights = widen_first<V>(reinterpret_cast<const Weight*>(rows[r] + first * sizeof(Weight)), count);
          HOTROW_UNROLL
          for (size_t u = 0; u < Uses; ++u) sums[r][u] = V::fma(weights, x[u], sums[r][u]);
        }
      });
  HOTROW_UNROLL
  for (size_t r = 0; r < Rows; ++r) {
    HOTROW_UNROLL
    for (size_t u = 0; u < Uses; ++u) {
      if (u < use_count && first_row + r < matrix.outputs) {
        uses[u].output[first_output + first_row + r] = V::sum(sums[r][u]);
      }
    }
  }
}

template <class V, class Weight>
void multiply_dense_of(const DenseMatrix& matrix, const MatrixUse* uses, size_t count, size_t first_output) {
  constexpr size_t rows = 4;
  for (size_t u = 0; u < count; u += V::dense_uses) {
    for (size_t row = 0; row < matrix.outputs; row += rows) {
      if (count - u == 1) {
        dense_block<V, Weight, rows, 1>(matrix, row, uses + u, 1, first_output);
      } else {
        dense_block<V, Weight, rows, V::dense_uses>(matrix, row, uses + u, count - u, first_output);
      }
    }
  }
}

template <class V>
void multiply_dense(const DenseMatrix& matrix, const MatrixUse* uses, size_t count, size_t first_output) {
  if (matrix.type == WeightType::f32) multiply_dense_of<V, float>(matrix, uses, count, first_output);
  if (matrix.type == WeightType::f16) multiply_dense_of<V, Half>(matrix, uses, count, first_output);
  if (matrix.type == WeightType::bf16) multiply_dense_of<V, BFloat>(matrix, uses, count, first_output);
  if (matrix.type == WeightType::f8_e4m3) multiply_dense_of<V, Fp8>(matrix, uses, count, first_output);
}

// Adds to the columns from `first`; each vector has `count` of them. Past the last row it repeats that row.
template <class V, size_t Vectors>
HOTROW_INLINE void add_product_columns(const FloatProduct& p, size_t first, size_t count) {
  constexpr size_t rows = 6;
  for (size_t m = 0; m < p.m; m += rows) {
    const float* left[rows];
    HOTROW_UNROLL
    for (size_t r = 0; r < rows; ++r) left[r] = p.left + smaller(m + r, p.m - 1) * p.left_row_stride;
    typename V::F sums[rows][Vectors] = {};
    accumulate<V>(
        sums, p.k, [&](size_t r, size_t k) { return left[r][k * p.left_column_stride]; },
        [&](size_t k, size_t v) { return V::load(p.right + k * p.right_stride + first + v * V::lanes, count); });
    HOTROW_UNROLL
    for (size_t r = 0; r < rows; ++r) {
      HOTROW_UNROLL
      for (size_t v = 0; v < Vectors; ++v) {
        if (m + r >= p.m) continue;
        float* at = p.sums + (m + r) * p.sums_stride + first + v * V::lanes;
        V::store(at, V::load(at, count) + sums[r][v], count);
      }
    }
  }
}

template <class V>
void add_product(const FloatProduct& shared) {
  const FloatProduct p = shared;  // a local copy, which stores cannot alias
  constexpr size_t vectors = V::registers / 8;
  size_t n = 0;
  for (; n + vectors * V::lanes <= p.n; n += vectors * V::lanes) add_product_columns<V, vectors>(p, n, V::lanes);
  for (; n < p.n; n += V::lanes) add_product_columns<V, 1>(p, n, smaller(V::lanes, p.n - n));
}

// A use's sums stay in registers for all its rows, and a pass's columns in the first cache for all the uses.
template <class V>
void add_sparse_tile(const SparseTile& shared) {
  const SparseTile tile = shared;  // a local copy, which stores cannot alias
  constexpr size_t vectors = 8;
  for (size_t first = 0; first < tile.columns; first += vectors * V::lanes) {
    const auto column = [&](size_t v) { return smaller(first + v * V::lanes, tile.columns); };
    for (size_t use = 0; use < tile.uses; ++use) {
      const size_t start = tile.starts[use], count = tile.starts[use + 1] - start;
      if (count == 0) continue;
      typename V::F sums[1][vectors] = {};
      accumulate<V>(
          sums, count, [&](size_t, size_t i) { return tile.coefficients[start + i]; },
          [&](size_t i, size_t v) {
            return V::load(tile.weights + tile.rows[start + i] * SparseTile::stride + first + v * V::lanes);
          });
      HOTROW_UNROLL
      for (size_t v = 0; v < vectors; ++v) {
        float* out = tile.sums[use] + tile.first_column + column(v);
        const size_t lanes = column(v + 1) - column(v);
        V::store(out, V::load(out, lanes) + sums[0][v], lanes);
      }
    }
  }
}

template <class V>
void rope(float* head, const float* cos, const float* sin, size_t pairs) {
  for_each_vector<V>(pairs, [&](size_t i, size_t count) {
    const auto first = V::load(head + i, count), second = V::load(head + pairs + i, count);
    const auto c = V::load(cos + i, count), s = V::load(sin + i, count);
    V::store(head + i, first * c - second * s, count);
    V::store(head + pairs + i, second * c + first * s, count);
  });
}

template <class V>
void to_halves(const float* values, size_t size, Half* out) {
  for_each_vector<V>(size, [&](size_t i, size_t count) { V::store_halves(out + i, V::load(values + i, count)); });
}

template <class V>
float normalize(const float* x, const Norm& shared, float* out) {
  const Norm norm = shared;  // a local copy, which stores cannot alias
  const auto size = static_cast<float>(norm.size);
  auto sums = V::zero(), squares = V::zero();
  if (norm.bias != nullptr)
    for_each_vector<V>(norm.size, [&](size_t i, size_t count) { sums += V::load(x + i, count); });
  const float mean = norm.bias != nullptr ? V::sum(sums) / size : 0;
  for_each_vector<V>(norm.size, [&](size_t i, size_t count) {
    auto values = V::load(x + i, count) - V::broadcast(mean);
    if (count < V::lanes) values = V::keep((1U << count) - 1, values);
    squares = V::fma(values, values, squares);
  });
  const float energy = V::sum(squares);
  const auto scale = V::broadcast(1 / __builtin_sqrtf(energy / size + norm.epsilon));
  for_each_vector<V>(norm.size, [&](size_t i, size_t count) {
    const auto scaled = (V::load(x + i, count) - V::broadcast(mean)) * scale * V::load(norm.weight + i, count);
    V::store(out + i, norm.bias != nullptr ? scaled + V::load(norm.bias + i, count) : scaled, count);
  });
  return __builtin_sqrtf(energy + mean * mean * size);
}

// x times the normal distribution's integral, whose tail is Abramowitz and Stegun's 7.1.26: within 1.5e-7.
template <class V>
HOTROW_INLINE typename V::F exact_gelu(typename V::F x) {
  const auto z = V::abs(x) * 0.70710678F, t = 1 / (1 + z * 0.3275911F);
  const auto series =
      t * (0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
  return V::max(V::zero(), x) - V::abs(x) * 0.5F * series * exp<V>(-z * z);
}

// max and min give their second argument if it is NaN.
template <class V>
HOTROW_INLINE typename V::F neuron_value(const NeuronRule& rule, typename V::F x, typename V::F up) {
  switch (rule.activation) {
    case Activation::silu:
      return x / (1 + exp<V>(-x)) * up;
    case Activation::gelu_tanh:
      return x / (1 + exp<V>(-x * (1.59576912F + 0.07135482F * x * x))) * up;
    case Activation::gelu_erf:
      return exact_gelu<V>(x) * up;
    case Activation::clamped_swish:
      x = V::min(V::broadcast(rule.limit), x);
      return x / (1 + exp<V>(-rule.sharpness * x)) *
             (V::max(V::broadcast(-rule.limit), V::min(V::broadcast(rule.limit), up)) + 1);
    case Activation::relu_squared:
      x = V::max(V::zero(), x);
      return x * x * up;
    default:
      return V::max(V::zero(), x) * (rule.activation == Activation::relu_both ? V::max(V::zero(), up) : up);
  }
}

template <class V>
void gate(float* values, const float* gates, size_t size) {
  for_each_vector<V>(size, [&](size_t i, size_t count) {
    V::store(values + i, V::load(values + i, count) / (1 + exp<V>(-V::load(gates + i, count))), count);
  });
}

template <class V>
void activate(const NeuronRule& shared, float* first, const float* up, size_t size) {
  const NeuronRule rule = shared;
  for_each_vector<V>(size, [&](size_t i, size_t count) {
    const auto second = rule.gated ? V::load(up + i, count) : V::broadcast(1);
    V::store(first + i, neuron_value<V>(rule, V::load(first + i, count), second), count);
  });
}

template <class V>
void add_scaled(float* sum, const float* values, float scale, size_t size) {
  for_each_vector<V>(size, [&](size_t i, size_t count) {
    V::store(sum + i, V::fma(V::load(values + i, count), V::broadcast(scale), V::load(sum + i, count)), count);
  });
}

// The sum of term(first, count) over all vectors. Float lanes alone would lose a long tail of tiny terms.
template <class V, class Term>
HOTROW_INLINE double sum_of(size_t size, Term term) {
  constexpr size_t chunk = 256;
  double total = 0;
  for (size_t start = 0; start < size; start += chunk) {
    auto sums = V::zero();
    for_each_vector<V>(smaller(chunk, size - start),
                       [&](size_t i, size_t count) { sums += V::keep((1U << count) - 1, term(start + i, count)); });
    total += V::sum(sums);
  }
  return total;
}

template <class V>
float log_total(const float* values, size_t size) {
  const float peak = largest<V>(values, size);
  const double total =
      sum_of<V>(size, [&](size_t i, size_t count) { return exp<V>(V::load(values + i, count) - V::broadcast(peak)); });
  return peak + static_cast<float>(__builtin_log(total));
}

template <class V>
float divergence(const float* p, float p_total, const float* q, float q_total, size_t size) {
  return static_cast<float>(sum_of<V>(size, [&](size_t i, size_t count) {
    const auto log_p = V::load(p + i, count) - V::broadcast(p_total);
    return exp<V>(log_p) * (log_p - (V::load(q + i, count) - V::broadcast(q_total)));
  }));
}

}  // namespace
}  // namespace hotrow::cpu
