#include "gpu/kernels/common.h"
#include "gpu/kernels/selection.h"
#include "gpu/kernels/transfer.h"

namespace hotrow::gpu {

extern "C" __global__ void __launch_bounds__(widest_block) load_batch(LoadBatchArgs args) {
  launch_dependents();
  const size_t token = blockIdx.x;
  static_assert(sizeof(Place) == sizeof(uint2));
  const uint2 place =
      threadIdx.x == 0 ? __ldcg(reinterpret_cast<const uint2*>(args.host_places) + token) : make_uint2(0, 0);
  static_assert(sizeof(StateRun) == sizeof(uint4));
  const bool has_run = threadIdx.x == 0 && token < args.run_count;
  const uint4 run = has_run ? __ldcg(reinterpret_cast<const uint4*>(args.host_runs) + token) : make_uint4(0, 0, 0, 0);
  const size_t angle = token * args.angle_count + threadIdx.x;
  const float my_angle = threadIdx.x < args.angle_count ? __ldcg(args.host_angles + angle) : 0;
  float energy = 0, total = 0;
  for (uint32_t i = threadIdx.x; i < args.length / 4; i += blockDim.x) {
    const float4 x = __ldcg(reinterpret_cast<const float4*>(args.host_residual + token * args.length) + i);
    reinterpret_cast<float4*>(args.residual + token * args.length)[i] = x;
    energy += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    total += x.x + x.y + x.z + x.w;
  }
  if (threadIdx.x < args.angle_count) args.angles[angle] = my_angle;
  if (threadIdx.x == 0) args.places[token] = {place.x, place.y};
  if (has_run) args.runs[token] = {run.x, run.y, run.z, run.w};
  write_energy(args.energy, token, 0, 1, block_sum(energy), block_sum(total));
}

extern "C" __global__ void publish_input(PublishArgs args) {
  wait_for_previous_kernel();
  const uint32_t row = blockIdx.y, i = blockIdx.x * blockDim.x + threadIdx.x;
  const InputRow input(args.input, row);
  if (i < args.input.width) args.host_inputs[size_t{row} * args.input.width + i] = input[i];
  if (i >= warp_lanes || row >= args.tokens) return;
  const bool sink = SinkTest(args.selection, row).value();
  if (i == 0) args.host_sinks[row] = sink;
  const uint32_t use = row * args.uses.per_token + i;
  if (args.uses.choices != nullptr && i < args.uses.per_token) args.host_choices[use] = args.uses.choices[use];
}

extern "C" __global__ void read_memory(ReadMemoryArgs args) {
  uint32_t total = 0;
#pragma unroll 8
  for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < args.vectors; i += gridDim.x * blockDim.x) {
    const uint4 words = __ldcs(static_cast<const uint4*>(args.memory) + i);
    total += words.x + words.y + words.z + words.w;
  }
  total = warp_sum(total);
  if (threadIdx.x % warp_lanes == 0) atomicAdd(args.total, total);
}

}  // namespace hotrow::gpu
