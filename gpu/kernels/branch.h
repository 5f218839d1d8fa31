#pragma once

#include "gpu/kernels/operands.h"

namespace hotrow::gpu {

// Adds a branch's output to the residual, where finish_product cannot. The grid is [tokens, slices of the width].
struct BranchArgs {
  float* values;  // [tokens, per_token, stride]; overwritten
  uint32_t per_token;
  const ExpertChoice* choices;  // their weights; or null
  const float* host_sums;       // [tokens, stride], or null
  const float* bias;            // or null
  Norm branch_norm;             // each with no weight if there is none
  Norm residual_norm;
  float* residual;  // [tokens, stride]
  float residual_scale;
  uint32_t width;
  uint32_t stride;
  float* energy;  // [tokens, energy_size]

  HOTROW_SHARED bool has_norms() const { return branch_norm.weight != nullptr || residual_norm.weight != nullptr; }
};

}  // namespace hotrow::gpu
