#pragma once

#include "cpu/kernels/kernels.h"
#include "runtime/model/config.h"

namespace hotrow::cpu {

// Rotates the start of a head by a token's ModelConfig::rope_angles(). It leaves the pairs as halves, even if the model
// has them adjacent: queries and keys are reordered alike, which leaves their products as they were.
void apply_rope(const Kernels& kernels, const ModelConfig& config, const AttentionSpec& spec, const float* angles,
                float* head);

}  // namespace hotrow::cpu
