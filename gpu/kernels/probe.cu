#include "gpu/kernels/device.h"
#include "gpu/kernels/probe.h"

namespace hotrow::gpu {

// Uses what the model's kernels rest on: int8 products, shuffles, shared memory and atomics.
extern "C" __global__ void probe_dot(ProbeArgs args) {
  __shared__ int warp_sums[warp_lanes];
  launch_dependents();
  wait_for_previous_kernel();

  const unsigned word = blockIdx.x * blockDim.x + threadIdx.x;
  int sum = 0;
  if (word < args.words) {
    sum = __dp4a(__ldg(reinterpret_cast<const int*>(args.left) + word),
                 __ldg(reinterpret_cast<const int*>(args.right) + word), 0);
  }
  for (int distance = warp_lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(all_lanes, sum, distance);
  if (threadIdx.x % warp_lanes == 0) warp_sums[threadIdx.x / warp_lanes] = sum;
  __syncthreads();

  if (threadIdx.x != 0) return;
  for (unsigned warp = 1; warp < blockDim.x / warp_lanes; ++warp) sum += warp_sums[warp];
  atomicAdd(args.sum, sum);
}

}  // namespace hotrow::gpu
