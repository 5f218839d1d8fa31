#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/base/shared.h"

namespace hotrow {

constexpr uint32_t max_experts = 1024;
constexpr uint32_t max_experts_used = 32;

// How a router's logits choose a token's experts and weight them. Both devices compute with these functions.
struct RouterRule {
  enum Score : uint32_t { softmax, sigmoid };

  uint32_t experts = 1;
  uint32_t used = 1;
  Score score = softmax;
  bool renormalizes = true;  // the chosen experts' scores are divided by their sum
  float scale = 1;           // on the weights, after that
  // The experts form equal groups of two or more, and are chosen from the best `groups_used` of those.
  uint32_t groups = 1;
  uint32_t groups_used = 1;
  bool has_logit_bias = false;
  bool has_selection_bias = false;  // it changes which experts are chosen, and not their weights

  bool operator==(const RouterRule&) const = default;

  // The experts of the highest priority are chosen.
  HOTROW_SHARED float priority(float logit, float selection_bias) const {
    return (score == sigmoid ? logistic(logit) : logit) + selection_bias;
  }

  HOTROW_SHARED bool limits_groups() const { return groups_used < groups; }
  HOTROW_SHARED uint32_t group_of(uint32_t expert) const { return expert / (experts / groups); }

  // The sum of the group's two highest priorities; or with softmax, the highest. `priorities` is [experts].
  HOTROW_SHARED float group_priority(const float* priorities, uint32_t group) const {
    const uint32_t size = experts / groups;
    float best = -INFINITY, second = -INFINITY;
    for (uint32_t expert = group * size; expert < (group + 1) * size; ++expert) {
      second = fmaxf(second, fminf(best, priorities[expert]));
      best = fmaxf(best, priorities[expert]);
    }
    return score == softmax ? best : best + second;
  }

  // What weight() divides by. `logits` is [experts]; `chosen` is [used], highest priority first.
  HOTROW_SHARED float total(const float* logits, const uint32_t* chosen) const {
    if (score == sigmoid && !renormalizes) return 1;
    float sum = 1e-20F;  // every sigmoid may be zero
    for (uint32_t i = 0; i < (renormalizes ? used : experts); ++i) {
      sum += score_of(logits[renormalizes ? chosen[i] : i], logits[chosen[0]]);
    }
    return sum;
  }

  // Of the expert chosen[rank].
  HOTROW_SHARED float weight(const float* logits, const uint32_t* chosen, uint32_t rank, float total) const {
    return score_of(logits[chosen[rank]], logits[chosen[0]]) / total * scale;
  }

  HOTROW_SHARED static float logistic(float logit) { return 1 / (1 + expf(-logit)); }

 private:
  // Softmax subtracts the highest logit, so that nothing overflows.
  HOTROW_SHARED float score_of(float logit, float highest) const {
    return score == sigmoid ? logistic(logit) : expf(logit - highest);
  }
};

// How many of the values beat values[index]. A tie goes to the lower index.
HOTROW_SHARED uint32_t rank_among(const float* values, uint32_t count, uint32_t index) {
  uint32_t rank = 0;
  for (uint32_t other = 0; other < count; ++other) {
    rank += values[other] > values[index] || (values[other] == values[index] && other < index) ? 1 : 0;
  }
  return rank;
}

}  // namespace hotrow
