// The norms that no product can apply as it reads: of attention's heads and latents, and of per-layer embeddings.
#include "gpu/kernels/common.h"
#include "gpu/kernels/norms.h"

namespace hotrow::gpu {
namespace norms {

__device__ __forceinline__ void normalize_run(const NormedRuns& runs, uint32_t run, float limit) {
  const float* from = runs.from + size_t{blockIdx.y} * runs.from_stride + run * runs.size;
  const size_t first = size_t{blockIdx.y} * runs.to_stride + run * runs.size;
  float energy = 0;
  for (uint32_t i = threadIdx.x; i < runs.size; i += blockDim.x) energy += from[i] * from[i];
  const Normalizer normalizer(runs.norm, block_sum(energy), 0, runs.size);
  for (uint32_t i = threadIdx.x; i < runs.size; i += blockDim.x) {
    float value = runs.norm.weight != nullptr ? normalizer(from[i], i) : from[i];
    if (runs.addend != nullptr) value += runs.addend[first + i];
    runs.to[first + i] = limit > 0 && fabsf(value) > limit ? copysignf(limit, value) : value;
  }
}

}  // namespace norms

extern "C" __global__ void __launch_bounds__(block_threads) normalize_runs(NormArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  if (blockIdx.x < args.queries.count) return norms::normalize_run(args.queries, blockIdx.x, args.limit);
  const uint32_t run = blockIdx.x - args.queries.count;
  if (run < args.values.count) norms::normalize_run(args.values, run, args.limit);
  norms::normalize_run(args.keys, run, args.limit);
}

}  // namespace hotrow::gpu
