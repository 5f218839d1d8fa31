#pragma once

#include "cpu/team.h"
#include "runtime/base/buffer.h"
#include "runtime/model/model.h"

namespace hotrow {

// Turns the gradient at the output of `norm` into that at its input, `x`.
void back_through_norm(const cpu::Norm& norm, const float* x, float* gradient);

// One layer's mixer over a passage that starts at position 0. Each has a row for each token.
struct MixerRecord {
  size_t layer;
  size_t tokens;
  bool long_rope;
  RowsView projected;  // the mixer's input
  RowsView prepared;   // the same as the mixer leaves it: in attention, after its norms and RoPE
};

// Adds to `qkv`, which holds zeros, the gradient at `projected`. `attended` is that at the attention's output.
void back_through_attention(cpu::Team& team, const Model& model, const MixerRecord& record, RowsView attended,
                            RowsView qkv);

// Turns `attended` from the gradient after the output gate into that before it, and writes the gates' own to `qkv`.
// `gated` is the attention's output.
void back_through_output_gate(const AttentionSpec& attention, const MixerRecord& record, RowsView gated,
                              RowsView attended, RowsView qkv);

}  // namespace hotrow
