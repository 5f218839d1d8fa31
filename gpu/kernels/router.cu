#include "gpu/kernels/blocks.h"
#include "gpu/kernels/router.h"

namespace hotrow::gpu {

extern "C" __global__ void score_experts(RouterArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  const InputRow input(args.input, blockIdx.y);
  float sum = 0;
  if (blockIdx.x == args.rule.experts) {
    for (uint32_t i = threadIdx.x; i < args.input.width; i += blockDim.x) sum += __ldg(args.shared_gate + i) * input[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) args.shared_choices[blockIdx.y] = {0, RouterRule::logistic(sum)};
    return;
  }
  for (uint32_t i = threadIdx.x; i < args.input.width; i += blockDim.x) {
    sum += blocks::read_float(args.type, args.weights, blockIdx.x * args.input.width + i) * input[i];
  }
  sum = block_sum(sum) + (args.logit_bias != nullptr ? __ldg(args.logit_bias + blockIdx.x) : 0);
  // fmaxf drops a NaN, which has no rank and would leave a choice unwritten.
  if (threadIdx.x == 0) args.logits[blockIdx.y * args.rule.experts + blockIdx.x] = fmaxf(sum, -1e30F);
}

extern "C" __global__ void choose_experts_by_rank(RouterArgs args) {
  __shared__ float logits[max_experts], priorities[max_experts], group_priorities[max_experts / 2];
  __shared__ uint32_t chosen[max_experts_used];
  const RouterRule& rule = args.rule;
  launch_dependents();
  wait_for_previous_kernel();
  for (uint32_t e = threadIdx.x; e < rule.experts; e += blockDim.x) {
    logits[e] = args.logits[blockIdx.x * rule.experts + e];
    priorities[e] = rule.priority(logits[e], args.selection_bias != nullptr ? __ldg(args.selection_bias + e) : 0);
    priorities[e] = fmaxf(priorities[e], -1e30F);  // a damaged bias, likewise
  }
  __syncthreads();
  if (rule.limits_groups()) {
    for (uint32_t group = threadIdx.x; group < rule.groups; group += blockDim.x) {
      group_priorities[group] = rule.group_priority(priorities, group);
    }
    __syncthreads();
    for (uint32_t e = threadIdx.x; e < rule.experts; e += blockDim.x) {
      if (rank_among(group_priorities, rule.groups, rule.group_of(e)) >= rule.groups_used) priorities[e] = -INFINITY;
    }
    __syncthreads();
  }
  for (uint32_t e = threadIdx.x; e < rule.experts; e += blockDim.x) {
    const uint32_t rank = rank_among(priorities, rule.experts, e);
    if (rank < rule.used) chosen[rank] = args.replay != nullptr ? args.replay[rank] : e;
  }
  __syncthreads();
  const uint32_t rank = threadIdx.x;
  if (rank >= rule.used) return;
  const float weight = rule.weight(logits, chosen, rank, rule.total(logits, chosen));
  args.choices[blockIdx.x * rule.used + rank] = {chosen[rank], weight};
}

}  // namespace hotrow::gpu
