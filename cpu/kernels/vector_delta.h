#pragma once

#include "cpu/kernels/vector_common.h"

namespace hotrow::cpu {
namespace {

constexpr size_t delta_vectors = 4;

// Takes one token through the columns of the state from `first` on. `block` is [key_size, delta_vectors * V::lanes].
template <class V>
HOTROW_INLINE void update_columns(const DeltaRule& rule, size_t token, size_t first, float* block) {
  using F = typename V::F;
  const size_t at = token * rule.stride, key_size = rule.key_size;
  const float *key = rule.key + at, *query = rule.query + at;
  const auto element = [&](size_t row, size_t v) { return block + (row * delta_vectors + v) * V::lanes; };
  const auto column = [&](size_t v) { return smaller(first + v * V::lanes, rule.value_size); };
  const auto count = [&](size_t v) { return column(v + 1) - column(v); };

  F recalled[1][delta_vectors] = {};
  accumulate<V>(
      recalled, key_size, [&](size_t, size_t row) { return key[row]; },
      [&](size_t row, size_t v) { return V::load(element(row, v)); });
  const F decay = V::broadcast(rule.decay[at]), beta = V::broadcast(rule.beta[at]);
  F change[delta_vectors], out[delta_vectors] = {};
  HOTROW_UNROLL
  for (size_t v = 0; v < delta_vectors; ++v) {
    change[v] = beta * (V::load(rule.value + at + column(v), count(v)) - decay * recalled[0][v]);
  }
  for (size_t row = 0; row < key_size; ++row) {
    const F k = V::broadcast(key[row]), q = V::broadcast(query[row]);
    HOTROW_UNROLL
    for (size_t v = 0; v < delta_vectors; ++v) {
      const F updated = V::fma(k, change[v], decay * V::load(element(row, v)));
      V::store(element(row, v), updated);
      out[v] = V::fma(q, updated, out[v]);
    }
  }
  HOTROW_UNROLL
  for (size_t v = 0; v < delta_vectors; ++v) V::store(rule.out + token * rule.out_stride + column(v), out[v], count(v));
}

// Columns do not depend on one another, so a block of them stays in the first cache for all the tokens.
template <class V>
void delta_rule(const DeltaRule& rule) {
  for (size_t first = 0; first < rule.value_size; first += delta_vectors * V::lanes) {
    float* block = rule.state + first * rule.key_size;
    for (size_t token = 0; token < rule.tokens; ++token) update_columns<V>(rule, token, first, block);
  }
}

}  // namespace
}  // namespace hotrow::cpu
