#pragma once

#include "cpu/team.h"
#include "runtime/base/buffer.h"
#include "runtime/model/model.h"

namespace hotrow {

inline float dot_product(const float* a, const float* b, size_t size) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

inline float silu_slope(float x) {
  const float sigmoid = RouterRule::logistic(x);
  return sigmoid * (1 + x * (1 - sigmoid));
}

// Turns the gradient at the output of `norm` into that at its input, `x`.
void back_through_norm(const cpu::Norm& norm, const float* x, float* gradient);

// One layer's mixer over a passage that starts at position 0. Each has a row for each token.
struct MixerRecord {
  size_t layer;
  size_t tokens;
  bool long_rope;
  RowsView projected;  // the mixer's input
  RowsView prepared;   // the same as the mixer leaves it: in attention, after its norms and RoPE
  // The gradient at the keys and values of a shared cache, or null. Its readers add to it, and its owner takes it back.
  RowsView at_shared;
};

// The backward pass of the heads that share some keys and values, on one thread. Each view has a row for each token.
class HeadPass {
 public:
  // Values, and the gradient that is added to.
  struct Operand {
    RowsView values, gradient;
  };

  HeadPass(const cpu::Kernels& kernels, const Model& model, const MixerRecord& record, size_t key_size,
           size_t value_size);

  void set_keys_and_values(Operand keys, Operand values);
  void take_back(size_t head, Operand queries, RowsView at_outputs) const;

 private:
  const cpu::Kernels& kernels_;
  const Model& model_;
  const MixerRecord& record_;
  size_t key_size_, value_size_;
  Operand keys_, values_;
  Rows transposed_keys_;    // [key_size, tokens]
  Rows transposed_values_;  // [value_size, tokens]
  Rows shares_;             // [tokens, tokens] scores, then their softmax
  Rows slopes_;             // [tokens, tokens] the gradient at the shares, then at the scores
};

// Undoes cpu::apply_rope() for one head's gradient.
void back_through_rope(const cpu::Kernels& kernels, const ModelConfig& config, const AttentionSpec& attention,
                       const float* angles, float* head);

// Adds to `qkv`, which holds zeros, the gradient at `projected`. `attended` is that at the attention's output.
void back_through_attention(cpu::Team& team, const Model& model, const MixerRecord& record, RowsView attended,
                            RowsView qkv);

// Turns `attended` from the gradient after the output gate into that before it, and writes the gates' own to `qkv`.
// `gated` is the attention's output.
void back_through_output_gate(const AttentionSpec& attention, const MixerRecord& record, RowsView gated,
                              RowsView attended, RowsView qkv);

}  // namespace hotrow
