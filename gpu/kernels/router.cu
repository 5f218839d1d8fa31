#include "gpu/kernels/common.h"
#include "gpu/kernels/router.h"
#include "runtime/model/config.h"

namespace hotrow::gpu {

extern "C" __global__ void score_experts(RouterArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  const InputRow input(args.input, blockIdx.y);
  float sum = 0;
  for (uint32_t i = threadIdx.x; i < args.input.width; i += blockDim.x) {
    const uint32_t at = blockIdx.x * args.input.width + i;
    if (args.type == Scalar::f32) {
      sum += __ldg(static_cast<const float*>(args.weights) + at) * input[i];
    } else {
      const uint16_t bits = __ldg(static_cast<const uint16_t*>(args.weights) + at);
      sum += (args.type == Scalar::f16 ? half_to_float(bits) : from_bfloat(bits)) * input[i];
    }
  }
  sum = block_sum(sum);
  // fmaxf drops a NaN, which has no rank and would leave a choice unwritten.
  if (threadIdx.x == 0) args.logits[blockIdx.y * args.experts + blockIdx.x] = fmaxf(sum, -1e30F);
}

// An expert's slot is the number of experts that beat it. A tie goes to the lower index.
extern "C" __global__ void choose_experts_by_rank(RouterArgs args) {
  __shared__ float logits[max_experts];
  __shared__ uint32_t chosen[max_experts_used];
  launch_dependents();
  wait_for_previous_kernel();
  for (uint32_t e = threadIdx.x; e < args.experts; e += blockDim.x)
    logits[e] = args.logits[blockIdx.x * args.experts + e];
  __syncthreads();
  for (uint32_t e = threadIdx.x; e < args.experts; e += blockDim.x) {
    uint32_t rank = 0;
    for (uint32_t other = 0; other < args.experts; ++other) {
      rank += logits[other] > logits[e] || (logits[other] == logits[e] && other < e) ? 1 : 0;
    }
    if (rank < args.used) chosen[rank] = args.replay != nullptr ? args.replay[rank] : e;
  }
  __syncthreads();
  if (threadIdx.x >= args.used) return;
  const auto share = [&](uint32_t slot) { return __expf(logits[chosen[slot]] - logits[chosen[0]]); };
  float total = 0;
  for (uint32_t slot = 0; slot < args.used; ++slot) total += share(slot);
  args.choices[blockIdx.x * args.used + threadIdx.x] = {chosen[threadIdx.x], share(threadIdx.x) / total};
}

}  // namespace hotrow::gpu
