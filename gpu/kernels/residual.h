#pragma once

#include "gpu/kernels/branch.h"
#include "gpu/kernels/common.h"

namespace hotrow::gpu {

// Each thread reads only what it wrote itself.
__device__ __forceinline__ void normalize_in_place(float* values, uint32_t width, const Norm& norm) {
  if (norm.weight == nullptr) return;
  float total = 0, energy = 0;
  for (uint32_t i = threadIdx.x; i < width; i += blockDim.x) {
    total += values[i];
    energy += values[i] * values[i];
  }
  const Normalizer normalizer(norm, block_sum(energy), norm.bias != nullptr ? block_sum(total) : 0, width);
  for (uint32_t i = threadIdx.x; i < width; i += blockDim.x) values[i] = normalizer(values[i], i);
}

// The whole block calls it.
__device__ __forceinline__ void add_to_residual(const BranchArgs& args, size_t token) {
  float *values = args.values + token * args.per_token * args.stride, *residual = args.residual + token * args.stride;
  for (uint32_t i = threadIdx.x; i < args.width; i += blockDim.x) {
    float sum = args.host_sums != nullptr ? args.host_sums[token * args.stride + i] : 0;
#pragma unroll 4
    for (uint32_t use = 0; use < args.per_token; ++use) {
      sum += values[use * args.stride + i] *
             (args.choices != nullptr ? args.choices[token * args.per_token + use].weight : 1);
    }
    values[i] = sum + (args.bias != nullptr ? __ldg(args.bias + i) : 0);
  }
  normalize_in_place(values, args.width, args.branch_norm);
  for (uint32_t i = threadIdx.x; i < args.width; i += blockDim.x) residual[i] += values[i] * args.residual_scale;
  normalize_in_place(residual, args.width, args.residual_norm);
  float total = 0, energy = 0;
  for (uint32_t i = threadIdx.x; i < args.width; i += blockDim.x) {
    total += residual[i];
    energy += residual[i] * residual[i];
  }
  write_energy(args.energy, token, 0, 1, block_sum(energy), block_sum(total));
}

}  // namespace hotrow::gpu
