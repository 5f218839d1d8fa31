// A NeuronFfn after its predictor: a warp for each picked neuron's dot products, then a sum of their rows.
#include "gpu/kernels/blocks.h"

namespace hotrow::gpu {
namespace neurons {

constexpr uint32_t warps = block_threads / warp_lanes;

// One of a token's candidates.
struct Candidate {
  uint32_t row;
  bool exists;          // not past the end of its expert's rows
  float weight;         // the router's
  const float* scores;  // of its expert's neurons
  uint32_t first_neuron;
};

__device__ __forceinline__ Candidate candidate_of(const NeuronArgs& args, size_t token, uint32_t index) {
  const uint32_t routed = args.used * args.expert_rows;
  if (index >= routed) {
    return {.row = __ldg(args.first_rows + args.experts) + index - routed,
            .exists = true,
            .weight = 1,
            .scores = args.dense_scores + token * args.dense_neurons,
            .first_neuron = args.experts * args.expert_neurons};
  }
  const size_t use = token * args.used + index / args.expert_rows;
  const ExpertChoice choice = args.choices[use];
  const uint32_t row = __ldg(args.first_rows + choice.expert) + index % args.expert_rows;
  return {.row = row,
          .exists = row < __ldg(args.first_rows + choice.expert + 1),
          .weight = choice.weight,
          .scores = args.expert_scores + use * args.expert_neurons,
          .first_neuron = choice.expert * args.expert_neurons};
}

__device__ inline float dot_row(const StoredPart& part, uint32_t entry, uint32_t neuron, const PreparedInput& input) {
  float sum[1];
  blocks::dot_rows(part, entry, input, blockIdx.y, sum);
  return sum[0] + (part.bias != nullptr ? __ldg(part.bias + neuron) : 0);
}

// A lane has 32 outputs: in a quantised row one group, and in a float row one in every 32, so that loads coalesce.
__device__ __forceinline__ uint32_t output_of(WeightType type, uint32_t lane, uint32_t i) {
  return blockIdx.x * warp_lanes * group_inputs + (is_float(type) ? i * warp_lanes + lane : lane * group_inputs + i);
}

__device__ __forceinline__ void add_row(const NeuronArgs& args, uint32_t entry, float value,
                                        float (&sums)[group_inputs]) {
  const uint8_t* row = args.down.rows + size_t{entry} * args.down.row_bytes;
  const uint32_t lane = threadIdx.x % warp_lanes, index = blockIdx.x * warp_lanes + lane;
  if (is_float(args.down.type)) {
#pragma unroll
    for (uint32_t i = 0; i < group_inputs; ++i) {
      const uint32_t output = output_of(args.down.type, lane, i);
      if (output < args.input.width) sums[i] += value * blocks::read_float(args.down.type, row, output);
    }
  } else if (index < args.input.count) {
    const blocks::Group group = blocks::read_any_group(args.down.type, row, index);
#pragma unroll
    for (uint32_t i = 0; i < group_inputs; ++i) sums[i] += value * group.weight(i);
  }
}

}  // namespace neurons

extern "C" __global__ void __launch_bounds__(block_threads, 4) dot_neurons_int8(NeuronArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  const uint32_t index = blockIdx.x * neurons::warps + threadIdx.x / warp_lanes;
  if (index >= args.candidates) return;
  const neurons::Candidate candidate = neurons::candidate_of(args, blockIdx.y, index);
  const uint32_t entry = candidate.row, neuron = candidate.exists ? __ldg(args.ids + entry) : candidate.first_neuron;
  const float score = candidate.scores[neuron - candidate.first_neuron];
  float value = 0;
  unsigned long long bytes = 0;
  if (candidate.exists && !(score < args.threshold)) {
    const float first = neurons::dot_row(args.first, entry, neuron, args.input);
    const bool reads_up = args.rule.gated && !(first <= 0);
    value = args.rule(first, reads_up ? neurons::dot_row(args.up, entry, neuron, args.input) : 1) +
            score * 0;  // keeps a NaN
    bytes = args.first.row_bytes + (reads_up ? args.up.row_bytes : 0) + (value != 0 ? args.down.row_bytes : 0);
  }
  if (threadIdx.x % warp_lanes != 0) return;
  args.values[size_t{blockIdx.y} * args.candidates + index] = value * candidate.weight;
  if (bytes != 0) atomicAdd(args.bytes_read, bytes);
}

extern "C" __global__ void __launch_bounds__(block_threads) sum_neurons(NeuronArgs args) {
  using namespace neurons;
  __shared__ float partials[warps][group_inputs][warp_lanes + 1];
  launch_dependents();
  wait_for_previous_kernel();
  const uint32_t lane = threadIdx.x % warp_lanes, warp = threadIdx.x / warp_lanes, teams = gridDim.y * warps;
  float sums[group_inputs] = {};
  // Neurons are dealt out in turn, so that each warp gets its share of the hot ones.
  for (uint32_t first = blockIdx.y * warps + warp; first < args.candidates; first += teams * warp_lanes) {
    const uint32_t index = first + lane * teams;
    const float value = index < args.candidates ? args.values[size_t{blockIdx.z} * args.candidates + index] : 0;
    const uint32_t row = value != 0 ? candidate_of(args, blockIdx.z, index).row : 0;
    for (uint32_t left = __ballot_sync(all_lanes, value != 0); left != 0; left &= left - 1) {
      const uint32_t owner = __ffs(left) - 1;
      add_row(args, __shfl_sync(all_lanes, row, owner), __shfl_sync(all_lanes, value, owner), sums);
    }
  }
#pragma unroll
  for (uint32_t i = 0; i < group_inputs; ++i) partials[warp][i][lane] = sums[i];
  __syncthreads();
  for (uint32_t i = warp; i < group_inputs; i += warps) {
    float total = 0;
    for (uint32_t other = 0; other < warps; ++other) total += partials[other][i][lane];
    const uint32_t output = output_of(args.down.type, lane, i);
    if (output < args.input.width)
      args.sums[(size_t{blockIdx.z} * gridDim.y + blockIdx.y) * args.stride + output] = total;
  }
}

}  // namespace hotrow::gpu
