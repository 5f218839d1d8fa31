#pragma once

#include "gpu/kernels/operands.h"
#include "runtime/weights/types.h"

namespace hotrow::gpu {

// score_experts has the grid [experts, tokens], with one more expert if there is a shared gate.
// score_experts_for_prompt has [the same / router_rows, tokens / warps in a block].
// choose_experts_by_rank has a block for each token.
constexpr uint32_t router_rows = 8;
struct RouterArgs {
  Input input;
  uint32_t tokens;
  const uint8_t* weights;       // [experts, width]
  const float* logit_bias;      // [experts], or null
  const float* selection_bias;  // likewise
  const float* expert_scales;   // likewise; they multiply the weights
  const MatrixView* experts;    // [experts] of a pack, to tell which are resident; null without a nudge
  float nudge;
  WeightType type;
  RouterRule rule;
  float* logits;                 // [tokens, experts]
  ExpertChoice* choices;         // [tokens, used]
  const uint32_t* replay;        // [used] the experts to take whatever their logits; or null
  const float* shared_gate;      // [width], or null
  ExpertChoice* shared_choices;  // [tokens] the shared expert's weight
};

}  // namespace hotrow::gpu
