#include "gpu/kernels/device.h"
#include "tests/standin/test_kernels.h"

namespace hotrow::gpu {

// clang-format off
#define HOTROW_TEST_KERNELS(X)       \
  X(copy_words, TestArgs)            \
  X(copy_vector, TestArgs)           \
  X(reverse_in_shared, TestArgs)     \
  X(read_unwritten_shared, TestArgs) \
  X(split_barrier, TestArgs)         \
  X(note_block_order, TestArgs)      \
  X(warp_operations, TestArgs)       \
  X(arithmetic, TestArgs)
// clang-format on

extern "C" __global__ void copy_words(TestArgs args) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < args.count) args.output[i] = __ldg(args.input + i);
}

extern "C" __global__ void copy_vector(TestArgs args) {
  *reinterpret_cast<uint4*>(args.output) = *reinterpret_cast<const uint4*>(args.input);
}

// Leaves out its barrier if `count` is 0.
extern "C" __global__ void reverse_in_shared(TestArgs args) {
  auto* shared = dynamic_shared<uint32_t>();
  shared[threadIdx.x] = threadIdx.x;
  if (args.count != 0) __syncthreads();
  args.output[threadIdx.x] = shared[blockDim.x - 1 - threadIdx.x];
}

// A template, since the compiler places a template's statics differently.
template <class T>
__device__ T swap_with_shared(T value) {
  __shared__ T slot;
  return atomicExch(&slot, value);
}

extern "C" __global__ void read_unwritten_shared(TestArgs args) {
  __shared__ uint32_t slot;
  args.output[blockIdx.x] = atomicExch(&slot, 0) & swap_with_shared(0U);
}

extern "C" __global__ void split_barrier(TestArgs /*args*/) {
  if (threadIdx.x == 0) {
    __syncthreads();
  } else {
    __syncwarp();
  }
}

// output[0] counts; the blocks follow in the order in which they ran.
extern "C" __global__ void note_block_order(TestArgs args) { args.output[1 + atomicAdd(args.output, 1)] = blockIdx.x; }

// output: [threads, 6]. The last 8 lanes of each warp leave before the final ballot.
extern "C" __global__ void warp_operations(TestArgs args) {
  const unsigned id = threadIdx.x;
  uint32_t* output = args.output + 6 * id;
  output[0] = __shfl_sync(all_lanes, id, 3, 8);
  output[1] = __shfl_down_sync(all_lanes, id, 2, 16);
  output[2] = __shfl_up_sync(all_lanes, id, 5);
  output[3] = id % warp_lanes < 16 ? __shfl_xor_sync(0x0000ffff, id, 1) : __shfl_xor_sync(0xffff0000, id, 2);
  output[4] = __syncthreads_count(id % 3 == 0);
  if (id % warp_lanes >= 24) return;
  output[5] = __ballot_sync(all_lanes, id % 2 == 0);
}

// output: [9]
extern "C" __global__ void arithmetic(TestArgs args) {
  uint32_t* output = args.output;
  output[0] = prmt(0x83020100, 0x07060504, 0xb937);
  output[1] = __byte_perm(0x83020100, 0x07060504, 0xb937);
  output[2] = __dp4a(static_cast<int>(0x80ff0203), 0x7f020304, 10);
  output[3] = __dp4a(0x80ff0203U, 0x7f020304U, 10U);
  output[4] = float_to_half(1 + 0x1p-11F) << 16 | float_to_half(1 + 0x3p-11F);
  output[5] = float_to_half(0x3p-25F) << 16 | float_to_half(-65520.0F);
  output[6] = __float_as_uint(half_to_float(0xc100));
  output[7] = __float2int_rn(2.5F) + __float2int_rn(NAN);
  output[8] = 0;
  for (uint16_t half = 0; half <= 0x7c00; ++half) output[8] += float_to_half(half_to_float(half)) != half;
}

}  // namespace hotrow::gpu
