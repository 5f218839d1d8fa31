// Residual streams, between the products with their own small matrices. A thread reads back only what it wrote itself.
#include "gpu/kernels/common.h"
#include "gpu/kernels/streams.h"
#include "runtime/model/layer_spec.h"

namespace hotrow::gpu {
namespace streams {

// The block's stream of its token, among [tokens, count, width]; and among the streams themselves.
__device__ __forceinline__ size_t dense_offset(uint32_t count, uint32_t width) {
  return (size_t{blockIdx.y} * count + blockIdx.x) * width;
}
__device__ __forceinline__ float* own_stream(const Streams& streams) {
  return streams.values + size_t{blockIdx.y} * streams.stride + blockIdx.x * streams.width;
}

__device__ __forceinline__ Normalizer own_normalizer(const Norm& norm, float energy, uint32_t width) {
  return {{.weight = norm.weight + blockIdx.x * width, .epsilon = norm.epsilon}, energy, 0, width};
}

}  // namespace streams

extern "C" __global__ void __launch_bounds__(widest_block) normalize_streams(NormalizeStreamsArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  const uint32_t width = args.streams.width;
  const size_t token = blockIdx.y;
  float* stream = streams::own_stream(args.streams);
  const bool adds = args.branch != nullptr;
  const float injection =
      adds ? 2 * RouterRule::logistic(args.injections[token * args.injection_stride + blockIdx.x]) : 0;
  float energy = 0;
  for (uint32_t i = threadIdx.x; i < width; i += blockDim.x) {
    const float value = fmaf(injection, adds ? args.branch[token * args.branch_stride + i] : 0, stream[i]);
    stream[i] = value;
    energy += value * value;
  }
  if (args.norm.weight == nullptr) return;
  energy = block_sum(energy);
  const Normalizer normalizer = streams::own_normalizer(args.norm, energy, width);
  float* normed = args.normed + streams::dense_offset(args.streams.count, width);
  for (uint32_t i = threadIdx.x; i < width; i += blockDim.x) normed[i] = normalizer(stream[i], i);
  if (args.energy != nullptr) write_energy(args.energy, token, blockIdx.x, gridDim.x, energy, 0);
}

extern "C" __global__ void __launch_bounds__(block_threads) mix_streams(MixStreamsArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  const uint32_t i = blockIdx.x * block_threads + threadIdx.x;
  const size_t token = blockIdx.y;
  if (i >= args.width) return;
  float sum = 0;
#pragma unroll 4
  for (uint32_t stream = 0; stream < args.count; ++stream) {
    const size_t at = (token * args.count + stream) * args.width + i;
    sum += args.normed[at] * RouterRule::logistic(args.gates[at]);
  }
  args.mixed[token * args.stride + i] = sum / static_cast<float>(args.count);
  args.branch[token * args.stride + i] = 0;
}

extern "C" __global__ void __launch_bounds__(widest_block) gate_ngrams(GateNgramsArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  const uint32_t count = args.streams.count, width = args.streams.width;
  const float* normed = args.normed + streams::dense_offset(count, width);
  float* key = args.keys_and_value + streams::dense_offset(count + 1, width);
  const float* value = key + (count - blockIdx.x) * width;
  float key_energy = 0, value_energy = 0;
  for (uint32_t i = threadIdx.x; i < width; i += blockDim.x) {
    key_energy += key[i] * key[i];
    value_energy += value[i] * value[i];
  }
  const Normalizer key_normalizer = streams::own_normalizer(args.key_norm, block_sum(key_energy), width);
  float match = 0;
  for (uint32_t i = threadIdx.x; i < width; i += blockDim.x) match += key_normalizer(key[i], i) * normed[i];
  const float gate = NgramSpec::gate(block_sum(match), width);
  const Normalizer gated_normalizer =
      streams::own_normalizer(args.gated_norm, gate * gate * block_sum(value_energy), width);
  float* stream = streams::own_stream(args.streams);
  for (uint32_t i = threadIdx.x; i < width; i += blockDim.x) {
    stream[i] += gate * value[i];
    key[i] = gated_normalizer(gate * value[i], i);
  }
}

}  // namespace hotrow::gpu
