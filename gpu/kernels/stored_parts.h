#pragma once

#include "gpu/kernels/common.h"
#include "gpu/kernels/stored.h"

// What the kernels for stored weights do before and after their sums.
namespace hotrow::gpu {

// In a GEMM, whose grid has each expert's parts in z.
__device__ __forceinline__ StoredPart part_of_block(const StoredArgs& args) {
  return args.views != nullptr ? args.views[blockIdx.z / args.parts].parts[blockIdx.z % args.parts] : args.only_part;
}

// The start of a block's rows, while the kernel before is still running.
__device__ __forceinline__ void prefetch_rows(const StoredPart& part, uint32_t first_row, uint32_t bytes) {
  for (uint32_t offset = 128 * threadIdx.x; offset < min(bytes, 256 * blockDim.x); offset += 128 * blockDim.x) {
    prefetch_to_l2(part.rows + size_t{first_row} * part.row_bytes + offset, 16);
  }
}

__device__ __forceinline__ void write_output(const StoredArgs& args, const StoredPart& part, uint32_t use, uint32_t row,
                                             float sum) {
  if (row >= part.outputs) return;
  args.out[size_t{use} * args.stride + part.first_output + row] =
      sum * part.scale + (part.bias != nullptr ? __ldg(part.bias + row) : 0);
}

// Every lane has the same sums.
template <uint32_t Rows>
__device__ __forceinline__ void write_warp_outputs(const StoredArgs& args, const StoredPart& part, uint32_t use,
                                                   uint32_t first_row, const float (&sums)[Rows]) {
  float mine = 0;
#pragma unroll
  for (uint32_t r = 0; r < Rows; ++r) mine = threadIdx.x % warp_lanes == r ? sums[r] : mine;
  if (threadIdx.x % warp_lanes < Rows) write_output(args, part, use, first_row + threadIdx.x % warp_lanes, mine);
}

}  // namespace hotrow::gpu
