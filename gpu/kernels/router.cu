#include "gpu/kernels/blocks.h"
#include "gpu/kernels/router.h"
#include "gpu/kernels/stored.h"

namespace hotrow::gpu {
namespace router {

// The shared expert's gate is one more row, after the experts'.
__device__ __forceinline__ StoredPart row_of(const RouterArgs& args, uint32_t row) {
  if (row >= args.rule.experts && args.shared_gate != nullptr)
    return {.rows = reinterpret_cast<const uint8_t*>(args.shared_gate), .type = WeightType::f32};
  const size_t row_bytes = args.input.width * (args.type == WeightType::f32 ? 4 : 2);
  return {.rows = args.weights + min(row, args.rule.experts - 1) * row_bytes, .type = args.type};
}

// Adds the products of `Rows` rows with every `step`th run of 8 inputs from `first`.
template <uint32_t Rows>
__device__ __forceinline__ void add_products(const RouterArgs& args, uint32_t first_row, uint32_t token, uint32_t first,
                                             uint32_t step, float (&sums)[Rows]) {
  const InputRow input(args.input, token);
  const uint32_t width = args.input.width, wide = width % 8 == 0 ? width : 0;
  for (uint32_t start = 8 * first; start < wide; start += 8 * step) {
    InputElement elements[8];
    float weights[Rows][8];
#pragma unroll
    for (uint32_t i = 0; i < 8; ++i) elements[i] = load_element(args.input, token, start + i);
#pragma unroll
    for (uint32_t r = 0; r < Rows; ++r) {
      const StoredPart row = row_of(args, first_row + r);
      blocks::read_floats(row.type, row.rows, start, weights[r]);
    }
#pragma unroll
    for (uint32_t i = 0; i < 8; ++i) {
      const float x = input.normed(elements[i]);
#pragma unroll
      for (uint32_t r = 0; r < Rows; ++r) sums[r] += weights[r][i] * x;
    }
  }
  for (uint32_t i = wide + first; i < width; i += step) {
    const float x = input.normed(load_element(args.input, token, i));
#pragma unroll
    for (uint32_t r = 0; r < Rows; ++r) {
      const StoredPart row = row_of(args, first_row + r);
      sums[r] += blocks::read_float(row.type, row.rows, i) * x;
    }
  }
}

__device__ __forceinline__ void write_score(const RouterArgs& args, uint32_t row, uint32_t token, float sum) {
  if (row == args.rule.experts && args.shared_gate != nullptr)
    args.shared_choices[token] = {0, RouterRule::logistic(sum)};
  if (row >= args.rule.experts) return;
  sum += args.logit_bias != nullptr ? __ldg(args.logit_bias + row) : 0;
  // fmaxf drops a NaN, which has no rank and would leave a choice unwritten.
  args.logits[token * args.rule.experts + row] = fmaxf(sum, -1e30F);
}

}  // namespace router

extern "C" __global__ void __launch_bounds__(block_threads) score_experts(RouterArgs args) {
  launch_dependents();
  const StoredPart row = router::row_of(args, blockIdx.x);
  const uint32_t offset = 128 * threadIdx.x;
  if (offset < args.input.width * (row.type == WeightType::f32 ? 4 : 2)) prefetch_to_l2(row.rows + offset, 16);
  prefetch_norm(args.input);
  wait_for_previous_kernel();
  float sums[1] = {};
  router::add_products(args, blockIdx.x, blockIdx.y, threadIdx.x, block_threads, sums);
  const float sum = block_sum(sums[0]);
  if (threadIdx.x == 0) router::write_score(args, blockIdx.x, blockIdx.y, sum);
}

// A block's warps have a token each, and find the same rows in the first cache.
extern "C" __global__ void __launch_bounds__(block_threads) score_experts_for_prompt(RouterArgs args) {
  const uint32_t token = (blockIdx.y * block_threads + threadIdx.x) / warp_lanes, lane = threadIdx.x % warp_lanes;
  if (token >= args.tokens) return;
  float sums[router_rows] = {}, mine = 0;
  router::add_products(args, blockIdx.x * router_rows, token, lane, warp_lanes, sums);
#pragma unroll
  for (uint32_t r = 0; r < router_rows; ++r) {
    const float sum = warp_sum(sums[r]);
    mine = lane == r ? sum : mine;
  }
  if (lane < router_rows) router::write_score(args, blockIdx.x * router_rows + lane, token, mine);
}

extern "C" __global__ void choose_experts_by_rank(RouterArgs args) {
  __shared__ float logits[max_experts], priorities[max_experts], group_priorities[max_experts / 2];
  __shared__ uint32_t chosen[max_experts_used];
  const RouterRule& rule = args.rule;
  launch_dependents();
  wait_for_previous_kernel();
  for (uint32_t e = threadIdx.x; e < rule.experts; e += blockDim.x) {
    logits[e] = args.logits[blockIdx.x * rule.experts + e];
    const float nudge = args.experts != nullptr && args.experts[e].rows[codes::coarse] > 0 ? args.nudge : 0;
    priorities[e] =
        rule.priority(logits[e] + nudge, args.selection_bias != nullptr ? __ldg(args.selection_bias + e) : 0);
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
  args.choices[blockIdx.x * rule.used + rank] = {
      chosen[rank], args.expert_scales != nullptr ? weight * __ldg(args.expert_scales + chosen[rank]) : weight};
}

}  // namespace hotrow::gpu
