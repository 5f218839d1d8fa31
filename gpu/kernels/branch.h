#pragma once

#include "gpu/kernels/operands.h"

namespace hotrow::gpu {

// Adds a branch's output to the residual, where finish_product cannot. The grid is [tokens, slices of the width].
struct BranchArgs {
  float* values;  // [tokens, per_token, stride]; overwritten
  uint32_t per_token;
  const ExpertChoice* choices;  // their weights; or null
  HeldExperts held;             // the uses of other experts have no values
  const float* host_sums;       // [tokens, stride], or null
  const float* bias;            // or null
  // These apply in this order. A norm with no weight is left out.
  Norm inner_norm;
  const float* addend;  // [tokens, stride], or null
  Norm branch_norm;
  float residual_scale = 1;
  float* residual;    // [tokens, stride]
  uint32_t replaces;  // what the residual held, in place of adding to it
  Norm residual_norm;
  float output_scale = 1;
  uint32_t width;
  uint32_t stride;
  float* energy;  // [tokens, energy_size]

  // Whether an element needs only its own sum added.
  HOTROW_SHARED bool is_plain() const {
    return inner_norm.weight == nullptr && branch_norm.weight == nullptr && residual_norm.weight == nullptr &&
           output_scale == 1 && replaces == 0;
  }
};

}  // namespace hotrow::gpu
