#pragma once

#include "cpu/kernels/vector_common.h"

// Mamba's scan, and the convolution that every recurrent mixer starts with.
namespace hotrow::cpu {
namespace {

constexpr size_t scan_vectors = 2;

// Takes Tokens tokens through the columns of the state from `first` on. `block` is
// [state_size, scan_vectors * V::lanes]. A row is loaded and stored once for them all, and yet each token's arithmetic
// is the same for any Tokens, so it does not matter where a prompt is cut into batches.
template <class V, size_t Tokens>
HOTROW_INLINE void scan_columns(const StateScan& scan, size_t token, size_t first, float* block) {
  using F = typename V::F;
  const size_t stride = scan.stride, state_size = scan.state_size;
  const float *x = scan.x + token * stride, *b = scan.b + token * stride, *c = scan.c + token * stride;
  const auto column = [&](size_t v) { return smaller(first + v * V::lanes, scan.head_size); };
  const auto count = [&](size_t v) { return column(v + 1) - column(v); };

  F decay[Tokens], input[Tokens][scan_vectors], out[Tokens][scan_vectors];
  HOTROW_UNROLL
  for (size_t t = 0; t < Tokens; ++t) {
    decay[t] = V::broadcast(scan.decays[token + t]);
    HOTROW_UNROLL
    for (size_t v = 0; v < scan_vectors; ++v) {
      const F given = V::load(x + t * stride + column(v), count(v));
      input[t][v] = given * V::broadcast(scan.time_steps[token + t]);
      out[t][v] = given * V::broadcast(scan.skip);
    }
  }
  for (size_t row = 0; row < state_size; ++row, block += scan_vectors * V::lanes) {
    F state[scan_vectors];
    HOTROW_UNROLL
    for (size_t v = 0; v < scan_vectors; ++v) state[v] = V::load(block + v * V::lanes);
    HOTROW_UNROLL
    for (size_t t = 0; t < Tokens; ++t) {
      const F written = V::broadcast(b[t * stride + row]), read = V::broadcast(c[t * stride + row]);
      HOTROW_UNROLL
      for (size_t v = 0; v < scan_vectors; ++v) {
        state[v] = V::fma(decay[t], state[v], written * input[t][v]);
        out[t][v] = V::fma(read, state[v], out[t][v]);
      }
    }
    HOTROW_UNROLL
    for (size_t v = 0; v < scan_vectors; ++v) V::store(block + v * V::lanes, state[v]);
  }
  HOTROW_UNROLL
  for (size_t t = 0; t < Tokens; ++t) {
    HOTROW_UNROLL
    for (size_t v = 0; v < scan_vectors; ++v) {
      V::store(scan.out + (token + t) * scan.out_stride + column(v), out[t][v], count(v));
    }
  }
}

// Columns do not depend on one another, so a block of them stays in the first cache for all the tokens.
template <class V>
void scan_state(const StateScan& scan) {
  constexpr size_t together = V::registers > 16 ? 4 : 2;
  for (size_t first = 0; first < scan.head_size; first += scan_vectors * V::lanes) {
    float* block = scan.state + first * scan.state_size;
    size_t token = 0;
    for (; token + together <= scan.tokens; token += together) scan_columns<V, together>(scan, token, first, block);
    for (; token < scan.tokens; ++token) scan_columns<V, 1>(scan, token, first, block);
  }
}

template <class V>
void convolve(const Convolution& given) {
  constexpr size_t tokens_ahead = 8;  // to prefetch
  const Convolution task = given;     // a local copy, which stores cannot alias
  const size_t kept = task.taps - 1, channels = task.channels;
  const auto input = [&](size_t row) -> const float* {  // the history's rows, then the tokens'
    return row < kept ? task.history + row * channels : task.values + (row - kept) * task.stride;
  };
  float history[(Convolution::max_taps - 1) * Convolution::max_channels];
  for (size_t row = 0; row < kept; ++row) {
    __builtin_memcpy(history + row * channels, input(task.tokens + row), channels * sizeof(float));
  }
  for (size_t token = task.tokens; token-- > 0;) {  // backwards, so that earlier tokens are still inputs
    if (token >= kept + tokens_ahead) prefetch_floats(input(token - tokens_ahead), channels);
    const float* inputs[Convolution::max_taps];
    for (size_t tap = 0; tap < task.taps; ++tap) inputs[tap] = input(token + tap);
    for_each_vector<V>(
        channels, [&](size_t i, size_t count) __attribute__((always_inline)) {
          auto sum = task.bias != nullptr ? V::load(task.bias + i, count) : V::zero();
          for (size_t tap = 0; tap < task.taps; ++tap) {
            sum = V::fma(V::load(task.weights + tap * task.weight_stride + i, count), V::load(inputs[tap] + i, count),
                         sum);
          }
          V::store(task.values + token * task.stride + i, sum, count);
        });
  }
  __builtin_memcpy(task.history, history, kept * channels * sizeof(float));
}

}  // namespace
}  // namespace hotrow::cpu
