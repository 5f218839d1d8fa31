#include "predictor/selection/router.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace hotrow {
namespace {

// Gives the lowest priority to the experts of all but the best groups.
void keep_best_groups(const RouterRule& rule, float* priorities) {
  std::array<float, max_experts> of_groups;
  for (uint32_t group = 0; group < rule.groups; ++group) of_groups[group] = rule.group_priority(priorities, group);
  const size_t size = rule.experts / rule.groups;
  for (uint32_t group = 0; group < rule.groups; ++group) {
    if (rank_among(of_groups.data(), rule.groups, group) < rule.groups_used) continue;
    std::fill_n(priorities + group * size, size, -INFINITY);
  }
}

}  // namespace

void choose_experts(const RouterRule& rule, const float* logits, std::span<const float> selection_bias,
                    uint32_t* experts) {
  std::array<float, max_experts> priorities;
  for (uint32_t expert = 0; expert < rule.experts; ++expert) {
    priorities[expert] = rule.priority(logits[expert], selection_bias.empty() ? 0 : selection_bias[expert]);
  }
  if (rule.limits_groups()) keep_best_groups(rule, priorities.data());
  uint32_t filled = 0;  // an insertion sort that keeps only the best
  for (uint32_t expert = 0; expert < rule.experts; ++expert) {
    const auto beats = [&](uint32_t rank) { return priorities[expert] > priorities[experts[rank]]; };
    if (filled == rule.used && !beats(filled - 1)) continue;
    filled = std::min(filled + 1, rule.used);
    uint32_t rank = filled - 1;
    for (; rank > 0 && beats(rank - 1); --rank) experts[rank] = experts[rank - 1];
    experts[rank] = expert;
  }
}

void weight_experts(const RouterRule& rule, const float* logits, const uint32_t* experts, ExpertChoice* choices) {
  const float total = rule.total(logits, experts);
  for (uint32_t rank = 0; rank < rule.used; ++rank) {
    choices[rank] = {.expert = experts[rank], .weight = rule.weight(logits, experts, rank, total)};
  }
}

float weight_shared_expert(std::span<const float> gate, const float* input) {
  return RouterRule::logistic(std::transform_reduce(gate.begin(), gate.end(), input, 0.F));
}

}  // namespace hotrow
