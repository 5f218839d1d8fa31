#pragma once

#include <cstdint>
#include <span>

#include "runtime/model/router_rule.h"

namespace hotrow {

struct ExpertChoice {
  uint32_t expert = 0;
  float weight = 1;
};

// Fills `experts`, which is [used], with those of the highest priority, best first. A tie goes to the lower index.
// `logits` is [experts], and so is `selection_bias` unless it is empty.
void choose_experts(const RouterRule& rule, const float* logits, std::span<const float> selection_bias,
                    uint32_t* experts);

// `experts` and `choices` are [used].
void weight_experts(const RouterRule& rule, const float* logits, const uint32_t* experts, ExpertChoice* choices);

// The weight of a shared expert that has a gate. `input` is the router's.
float weight_shared_expert(std::span<const float> gate, const float* input);

}  // namespace hotrow
