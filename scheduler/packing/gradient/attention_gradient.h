#pragma once

#include "cpu/team.h"
#include "runtime/base/buffer.h"
#include "runtime/model/model.h"

namespace hotrow {

// Turns the gradient at the output of `norm` into that at its input, `x`.
void back_through_norm(const cpu::Norm& norm, const float* x, float* gradient);

// One layer's attention over a passage that starts at position 0. Each has a row for each token.
struct AttentionRecord {
  size_t layer;
  size_t tokens;
  bool long_rope;
  RowsView projected;  // the output of qkv
  RowsView rotated;    // the same after its norms and RoPE
};

// Adds to `qkv`, which holds zeros, the gradient at `projected`. `attended` is that at the attention's output.
void back_through_attention(cpu::Team& team, const Model& model, const AttentionRecord& record, RowsView attended,
                            RowsView qkv);

}  // namespace hotrow
