#pragma once

#include "cpu/kernels/vector_blocks.h"

// The GEMM of unpacked rows with panels of tokens (stored.h). Float multiplications compete with the integer dot
// products for the same units, so each 32 weights take as few as can be: two, or three for groups of 16.
namespace hotrow::cpu {
namespace {

// What the instructions depend on. Types that agree in it share their code.
struct GemmForm {
  size_t group;
  uint32_t bits;
  bool shifts;  // as in BlockFormat
  bool offset;  // levels have one, which is a power of two
};

struct GemmBlock {
  const LevelChunk* rows;
  size_t weights;
  int offset_bit;
  const InputPanel* panels;
  float* sums;    // [panel, row, token]
  size_t stride;  // from one panel's sums to the next's
};

// A register block is panel_rows rows by the tokens of `Panels` panels, which fill `vectors`.
template <class V, GemmForm Form, size_t Panels>
class PanelProduct {
 public:
  [[gnu::noinline, gnu::flatten]] static void add_rows(GemmBlock block, size_t row_count) {
    for (size_t r = 0; r < row_count; r += panel_rows) {
      add_block(block);
      block.rows += panel_rows;
      block.sums += panel_rows * panel_tokens;
    }
  }

 private:
  static constexpr size_t per_panel = panel_tokens / V::lanes, vectors = Panels * per_panel, quads = Form.group / 4;
  using Ints = typename V::I[panel_rows][vectors];
  using Floats = typename V::F[panel_rows][vectors];

  HOTROW_INLINE static void add_block(const GemmBlock& block) {
    const auto sum_at = [&](size_t r, size_t v) {
      return block.sums + v / per_panel * block.stride + r * panel_tokens + token(v);
    };
    Floats sums;
    for_each([&](size_t r, size_t v) { sums[r][v] = V::load(sum_at(r, v)); });
    for (size_t g = 0; g < block.weights / 32; ++g) {
      Floats dots;
      scaled_dots<true>(block, g * 32 / Form.group, dots);
      if constexpr (Form.group == 16) scaled_dots<false>(block, 2 * g + 1, dots);
      for_each([&](size_t r, size_t v) {
        sums[r][v] = V::fma(dots[r][v], V::load(block.panels[v / per_panel].scales[g] + token(v)), sums[r][v]);
      });
    }
    for_each([&](size_t r, size_t v) { V::store(sum_at(r, v), sums[r][v]); });
  }

  HOTROW_INLINE static size_t token(size_t vector) { return vector % per_panel * V::lanes; }

  template <class Step>
  HOTROW_INLINE static void for_each(Step step) {
    HOTROW_UNROLL
    for (size_t i = 0; i < panel_rows * vectors; ++i) step(i / vectors, i % vectors);
  }

  // Adds the products of `Count` quads of weights. A row's four bytes are broadcast, so rows need no transposing.
  template <size_t Count>
  HOTROW_INLINE static void add_quads(const GemmBlock& block, size_t first, Ints& runs) {
    HOTROW_UNROLL
    for (size_t i = 0; i < Count; ++i) {
      const size_t quad = first + i;
      for_each([&](size_t r, size_t v) {
        const auto levels =
            load_unaligned<int32_t>(reinterpret_cast<const std::byte*>(block.rows[r].levels + 4 * quad));
        const auto x = V::load_ints(block.panels[v / per_panel].values[quad][token(v)], V::lanes);
        runs[r][v] = V::template add_to_run<Form.bits>(runs[r][v], V::broadcast_int(levels), x);
      });
    }
  }

  HOTROW_INLINE static void add_group(const GemmBlock& block, size_t group, Ints& totals) {
    if constexpr (Form.bits == 8) {  // a run has 32 bits, and can be the total itself
      add_quads<quads>(block, group * quads, totals);
    } else {
      constexpr size_t run_quads = V::run_length(Form.bits) < quads ? V::run_length(Form.bits) : quads;
      HOTROW_UNROLL
      for (size_t start = 0; start < quads; start += run_quads) {
        Ints runs = {};
        add_quads<run_quads>(block, group * quads + start, runs);
        for_each([&](size_t r, size_t v) { totals[r][v] = V::add_run(totals[r][v], runs[r][v]); });
      }
    }
  }

  // A group's weights . the int8 inputs. It replaces `dots` if `First`, and is otherwise added to them.
  template <bool First>
  HOTROW_INLINE static void scaled_dots(const GemmBlock& block, size_t group, Floats& dots) {
    const auto negated_sum = [&](size_t v) {
      const InputPanel& panel = block.panels[v / per_panel];
      return V::load_ints((Form.group == 16 ? panel.short_negated_sums[group] : panel.negated_sums[group]) + token(v),
                          V::lanes);
    };
    Ints totals = {};
    if constexpr (Form.offset) {  // start at minus what the offset will add
      for_each([&](size_t r, size_t v) {
        totals[r][v] = V::shift_ints_left(negated_sum(v), V::broadcast_int(block.offset_bit));
      });
    }
    add_group(block, group, totals);
    for_each([&](size_t r, size_t v) {
      const auto total = V::to_floats(totals[r][v]), scale = V::broadcast(block.rows[r].scales[group]);
      dots[r][v] = First ? total * scale : V::fma(total, scale, dots[r][v]);
      if (Form.shifts) dots[r][v] -= V::to_floats(negated_sum(v)) * V::broadcast(block.rows[r].shifts[group]);
    });
  }
};

template <class V, GemmForm Form, size_t Panels>
HOTROW_INLINE void multiply_blocks(GemmBlock all, size_t row_count, size_t panel_count) {
  for (; panel_count >= Panels; panel_count -= Panels, all.panels += Panels, all.sums += Panels * all.stride) {
    PanelProduct<V, Form, Panels>::add_rows(all, row_count);
  }
  if constexpr (Panels > 1) multiply_blocks<V, Form, Panels - 1>(all, row_count, panel_count);
}

}  // namespace
}  // namespace hotrow::cpu
