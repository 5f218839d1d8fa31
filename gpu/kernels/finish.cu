// The rest of a product: the rotation across chunks, the CPU's share, scales, exact rows, and the residual.
// A block has the same few columns of every chunk. Dynamic shared memory holds them twice.
#include "gpu/kernels/common.h"
#include "gpu/kernels/products.h"

namespace hotrow::gpu {

extern "C" __global__ void __launch_bounds__(finish_threads) finish_product(FinishArgs args) {
  __shared__ float exact_inputs[PackedMatrix::max_exact_rows];
  const uint32_t length = args.uses.length, count = length / args.chunk * finish_columns;
  const uint32_t block_size = count / args.blocks;  // this block's values in one Hadamard block: a power of two
  float *loaded = dynamic_shared<float>(), *transformed = loaded + count;
  const auto output_of = [&](uint32_t i) {
    return i / finish_columns * args.chunk + blockIdx.x * finish_columns + i % finish_columns;
  };
  launch_dependents();
  if (args.uses.choices != nullptr) wait_for_previous_kernel();

  const uint32_t block_uses = args.residual != nullptr ? args.uses.per_token : 1;
  float energy = 0, total = 0;
  for (uint32_t use = blockIdx.y * block_uses; use < (blockIdx.y + 1) * block_uses; ++use) {
    const MatrixView matrix = matrix_of(args.uses, use);
    const size_t row = size_t{use} * length;
    // This kernel's latency is on every token's path, so what it needs from DRAM is fetched before the wait.
    for (uint32_t i = threadIdx.x; i < count / finish_columns * (matrix.exact_rows + 2); i += blockDim.x) {
      const uint32_t n = output_of(i / (matrix.exact_rows + 2) * finish_columns), array = i % (matrix.exact_rows + 2);
      if (array == 0) prefetch_to_l2(matrix.output_scale + n, 16);
      if (array == 1) prefetch_to_l2(matrix.output_offset + n, 32);
      if (array >= 2) prefetch_to_l2(matrix.exact + (array - 2) * length + n, 16);
    }
    const uint32_t first_exact_input = threadIdx.x < matrix.exact_rows ? matrix.exact_input[threadIdx.x] : 0;
    wait_for_previous_kernel();
    if (blockIdx.x == 0 && threadIdx.x == 0)
      atomicAdd(args.bytes_read, static_cast<unsigned long long>(matrix.fixed_bytes));

    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
      const size_t at = row + output_of(i);
      if (args.fixed_sums == nullptr) {
        loaded[i] = args.values[at];
      } else {
        loaded[i] = static_cast<float>(static_cast<long long>(args.fixed_sums[at])) * (1 / fixed_point_one);
        args.fixed_sums[at] = 0;
      }
    }
    if (threadIdx.x / warp_lanes * warp_lanes < matrix.exact_rows) {
      const InputRow input(args.input, use / args.input.uses_per_row);
      for (uint32_t r = threadIdx.x; r < matrix.exact_rows; r += blockDim.x) {
        exact_inputs[r] = input[r == threadIdx.x ? first_exact_input : matrix.exact_input[r]];
      }
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
      const uint32_t within = i & (block_size - 1);
      const float* column = loaded + (i - within) + i % finish_columns;
      float sum = 0;
      for (uint32_t from = 0; from < block_size; from += finish_columns) {
        sum += __popc(from & within) % 2 != 0 ? -column[from] : column[from];
      }
      transformed[i] = sum;
    }
    __syncthreads();

    const float weight = args.residual_scale * (args.uses.choices != nullptr ? args.uses.choices[use].weight : 1);
    energy = total = 0;
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
      const uint32_t n = output_of(i), within = i & (block_size - 1);
      float* residual = args.residual != nullptr ? args.residual + size_t{blockIdx.y} * length + n : nullptr;
      const float before = residual != nullptr ? *residual : 0;
      const float scale = from_bfloat(__ldg(matrix.output_scale + n));
      float value = __ldg(matrix.output_offset + n);
      float rotated = args.host_sums != nullptr && matrix.host_has_rows != 0 ? args.host_sums[row + n] : 0;
#pragma unroll 8
      for (uint32_t r = 0; r < matrix.exact_rows; ++r)
        value += exact_inputs[r] * from_bfloat(__ldg(matrix.exact + r * length + n));
      const float* mixer = args.mixer + i / block_size * args.blocks;
      for (uint32_t from = 0; from < args.blocks; ++from)
        rotated += mixer[from] * transformed[from * block_size + within];
      value += rotated * scale;
      if (residual == nullptr) {
        args.values[row + n] = value;
      } else {
        value = *residual = before + value * weight;
        energy += value * value;
        total += value;
      }
    }
    __syncthreads();
  }
  if (args.residual == nullptr) return;
  write_energy(args.energy, blockIdx.y, blockIdx.x, gridDim.x, block_sum(energy),
               args.layer_norm != 0 ? block_sum(total) : 0);
}

}  // namespace hotrow::gpu
