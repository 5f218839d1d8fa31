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

__device__ __forceinline__ float branch_output(const BranchArgs& args, size_t token, uint32_t i) {
  const float* values = args.values + token * args.per_token * args.stride + i;
  float sum = args.host_sums != nullptr ? args.host_sums[token * args.stride + i] : 0;
  const float bias = args.bias != nullptr ? __ldg(args.bias + i) : 0;
#pragma unroll 8
  for (uint32_t use = 0; use < args.per_token; ++use) {
    const ExpertChoice choice =
        args.choices != nullptr ? args.choices[token * args.per_token + use] : ExpertChoice{0, 1};
    const float value = values[use * args.stride] * choice.weight;
    sum += args.held.holds(choice.expert) ? value : 0;
  }
  return sum + bias;
}

// The whole block calls it, as one of `slices` that share the token's elements out. Unless it is plain, there is one.
__device__ __forceinline__ void add_to_residual(const BranchArgs& args, size_t token, uint32_t slice = 0,
                                                uint32_t slices = 1) {
  float *values = args.values + token * args.per_token * args.stride, *residual = args.residual + token * args.stride;
  if (!args.is_plain()) {
    for (uint32_t i = threadIdx.x; i < args.width; i += blockDim.x) values[i] = branch_output(args, token, i);
    normalize_in_place(values, args.width, args.inner_norm);
    for (uint32_t i = threadIdx.x; args.addend != nullptr && i < args.width; i += blockDim.x)
      values[i] += args.addend[token * args.stride + i];
    normalize_in_place(values, args.width, args.branch_norm);
    for (uint32_t i = threadIdx.x; i < args.width; i += blockDim.x) {
      residual[i] = args.replaces != 0 ? values[i] : residual[i] + values[i] * args.residual_scale;
    }
    if (args.replaces != 0) return;
    normalize_in_place(residual, args.width, args.residual_norm);
  }
  float total = 0, energy = 0;
  for (uint32_t i = slice * blockDim.x + threadIdx.x; i < args.width; i += slices * blockDim.x) {
    const float value = args.is_plain() ? residual[i] + branch_output(args, token, i) * args.residual_scale
                                        : residual[i] * args.output_scale;
    residual[i] = value;
    total += value;
    energy += value * value;
  }
  write_energy(args.energy, token, slice, slices, block_sum(energy), block_sum(total));
}

}  // namespace hotrow::gpu
