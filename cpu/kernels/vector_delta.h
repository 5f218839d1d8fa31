#pragma once

#include "cpu/kernels/vector_common.h"

namespace hotrow::cpu {
namespace {

constexpr size_t delta_vectors = 4;

// The columns of a head's state from `first` on, as a block of [key_size, delta_vectors * V::lanes].
template <class V>
class DeltaColumns {
 public:
  HOTROW_INLINE DeltaColumns(const DeltaRule& rule, size_t first) : rule_(rule), first_(first) {}

  // One pass over the block updates it, reads it with the query, and recalls the next token's key. The chunked (WY)
  // form is no faster, and its rounding would depend on where a prompt is cut into batches.
  HOTROW_INLINE void take_tokens() {
    accumulate<V>(
        recalled_, rule_.key_size, [&](size_t, size_t row) { return rule_.key[row]; },
        [&](size_t row, size_t v) { return V::load(element(row, v)); });
    for (size_t token = 0; token + 1 < rule_.tokens; ++token) take_token<true>(token);
    take_token<false>(rule_.tokens - 1);
  }

 private:
  using F = typename V::F;
  static constexpr size_t tokens_ahead = 3;  // to prefetch

  template <bool RecallsNext>
  HOTROW_INLINE void take_token(size_t token) {
    const size_t at = token * rule_.stride;
    const float *key = rule_.key + at, *query = rule_.query + at;
    const F decay = V::broadcast(rule_.decay[at]), beta = V::broadcast(rule_.beta[at]);
    F change[delta_vectors], out[delta_vectors] = {};
    HOTROW_UNROLL
    for (size_t v = 0; v < delta_vectors; ++v) {
      change[v] = beta * V::fma(-decay, recalled_[0][v], V::load(rule_.value + at + column(v), count(v)));
      recalled_[0][v] = V::zero();
    }
    if (token + tokens_ahead < rule_.tokens) prefetch_token(token + tokens_ahead);
    for (size_t row = 0; row < rule_.key_size; ++row) {
      const F k = V::broadcast(key[row]), q = V::broadcast(query[row]);
      const F next_key = RecallsNext ? V::broadcast(key[rule_.stride + row]) : V::zero();
      HOTROW_UNROLL
      for (size_t v = 0; v < delta_vectors; ++v) {
        const F updated = V::fma(k, change[v], decay * V::load(element(row, v)));
        out[v] = V::fma(q, updated, out[v]);
        if (RecallsNext) recalled_[0][v] = V::fma(next_key, updated, recalled_[0][v]);
        V::store(element(row, v), updated);
      }
    }
    HOTROW_UNROLL
    for (size_t v = 0; v < delta_vectors; ++v) {
      V::store(rule_.out + token * rule_.out_stride + column(v), out[v], count(v));
    }
  }

  HOTROW_INLINE void prefetch_token(size_t token) const {
    const size_t at = token * rule_.stride, columns = column(delta_vectors) - first_;
    prefetch_floats(rule_.key + at, rule_.key_size);
    prefetch_floats(rule_.query + at, rule_.key_size);
    prefetch_floats(rule_.value + at + first_, columns);
    prefetch_floats(rule_.out + token * rule_.out_stride + first_, columns);
    prefetch_floats(rule_.beta + at, 1);
    prefetch_floats(rule_.decay + at, 1);
  }

  HOTROW_INLINE float* element(size_t row, size_t v) const {
    return rule_.state + first_ * rule_.key_size + (row * delta_vectors + v) * V::lanes;
  }
  HOTROW_INLINE size_t column(size_t v) const { return smaller(first_ + v * V::lanes, rule_.value_size); }
  HOTROW_INLINE size_t count(size_t v) const { return column(v + 1) - column(v); }

  const DeltaRule rule_;  // a copy, which stores cannot alias
  size_t first_;
  F recalled_[1][delta_vectors] = {};  // S'key, for the token that comes next
};

// Columns do not depend on one another, so a block of them stays in the first cache for all the tokens.
template <class V>
void delta_rule(const DeltaRule& rule) {
  for (size_t first = 0; first < rule.value_size; first += delta_vectors * V::lanes) {
    DeltaColumns<V>(rule, first).take_tokens();
  }
}

}  // namespace
}  // namespace hotrow::cpu
