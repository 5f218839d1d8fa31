#include "cpu/rope.h"

#include <algorithm>
#include <array>

namespace hotrow::cpu {

void apply_rope(const Kernels& kernels, const ModelConfig& config, const AttentionSpec& spec, const float* angles,
                float* head) {
  const size_t pairs = spec.rope_pairs;
  if (config.rope_adjacent) {
    std::array<float, max_attention_head_size> given;
    std::copy_n(head, 2 * pairs, given.begin());
    for (size_t i = 0; i < pairs; ++i) {
      head[i] = given[2 * i];
      head[pairs + i] = given[2 * i + 1];
    }
  }
  kernels.rope(head, angles + spec.first_angle, angles + spec.first_angle + pairs, pairs);
}

}  // namespace hotrow::cpu
