// The rest of a product: the parts' sum, the rotation across chunks, the CPU's share, scales, exact rows, and the
// residual. A block has the same few columns of every chunk, and a team of whole warps for each use that it has in
// hand.
//
// This kernel is on every token's path, so all that does not need the sums is done while they are still being made.
// That reads the product's input, so the kernel before it must call wait_then_launch_dependents().
#include "gpu/kernels/common.h"
#include "gpu/kernels/products.h"
#include "gpu/kernels/selection.h"

namespace hotrow::gpu {
namespace finish {

// A team's values in dynamic shared memory, each [chunks, columns].
struct Team {
  __device__ __forceinline__ explicit Team(const FinishArgs& args)
      : size(blockDim.x / args.teams),
        index(threadIdx.x / size),
        member(threadIdx.x - index * size),
        column_bits(__ffs(args.columns) - 1),
        count(args.uses.length / args.chunk * args.columns),
        results(dynamic_shared<float>() + index * finish_arrays * count),
        scales(results + count),
        sums(scales + count),
        transformed(sums + count) {}

  uint32_t size;
  uint32_t index;
  uint32_t member;
  uint32_t column_bits;
  uint32_t count;
  float* results;
  float* scales;  // times the use's weight
  float* sums;
  float* transformed;
};

__device__ __forceinline__ uint32_t output_of(const FinishArgs& args, const Team& team, uint32_t i) {
  return (i >> team.column_bits) * args.chunk + blockIdx.x * args.columns + (i & (args.columns - 1));
}

// The offset and the exact rows of output n. Whole warps call it.
__device__ __forceinline__ float unrotated_part(const FinishArgs& args, const MatrixView& matrix, uint32_t use,
                                                uint32_t n) {
  float value = __ldg(matrix.output_offset + n);
  for (uint32_t first = 0; first < matrix.exact_rows; first += warp_lanes) {
    const uint32_t rows = min(uint32_t{warp_lanes}, matrix.exact_rows - first);
    const uint32_t mine = __ldg(matrix.exact_input + first + min(threadIdx.x % warp_lanes, rows - 1));
    const float input = InputRow(args.input, use / args.input.uses_per_row)[mine];
    for (uint32_t start = 0; start < rows; start += 8) {
      uint16_t weights[8];
#pragma unroll
      for (uint32_t r = 0; r < 8; ++r) {
        weights[r] = start + r < rows ? __ldg(matrix.exact + (first + start + r) * args.uses.length + n) : 0;
      }
#pragma unroll
      for (uint32_t r = 0; r < 8; ++r) value += __shfl_sync(all_lanes, input, start + r) * from_bfloat(weights[r]);
    }
  }
  return value;
}

// Returns whether the card has sums for it.
__device__ __forceinline__ bool start_use(const FinishArgs& args, const Team& team, uint32_t use) {
  const MatrixView matrix = matrix_of(args.uses, use);
  if (args.skips_absent != 0 && args.uses.is_absent_expert(matrix)) return false;
  float weight = 1;
  if (args.residual != nullptr)
    weight = args.residual_scale * (args.uses.choices != nullptr ? args.uses.choices[use].weight : 1);
  for (uint32_t first = 0; first < team.count; first += team.size) {
    const uint32_t i = first + team.member, n = output_of(args, team, min(i, team.count - 1));
    const float scale = from_bfloat(__ldg(matrix.output_scale + n));
    const float value = unrotated_part(args, matrix, use, n);
    if (i >= team.count) continue;
    team.results[i] += value * weight;
    team.scales[i] = scale * weight;
  }
  if (blockIdx.x == 0 && team.member == 0)
    atomicAdd(args.bytes_read, static_cast<unsigned long long>(matrix.fixed_bytes));
  return true;
}

__device__ __forceinline__ void load_sums(const FinishArgs& args, const Team& team, uint32_t use) {
  constexpr uint32_t at_once = 16;
  for (uint32_t i = team.member; i < team.count; i += team.size) {
    const uint32_t n = output_of(args, team, i);
    const float host = args.host_sums != nullptr ? args.host_sums[size_t{use} * args.uses.length + n] : 0;
    const float* from = args.sums.at(0, use, args.uses.length) + n;
    float sum = 0;
    for (uint32_t first = 0; first < args.sums.parts; first += at_once) {
      float parts[at_once];
#pragma unroll
      for (uint32_t p = 0; p < at_once; ++p)
        parts[p] = first + p < args.sums.parts ? __ldcg(from + (first + p) * args.sums.part_stride) : 0;
#pragma unroll
      for (const float part : parts) sum += part;
    }
    team.sums[i] = sum;
    team.results[i] += host * team.scales[i];
  }
}

// Every thread of the block calls it.
__device__ __forceinline__ void add_rotated(const FinishArgs& args, const Team& team, const float* cycle,
                                            bool has_use) {
  const uint32_t block_size = team.count / args.blocks;  // the team's values in one Hadamard block: a power of two
  const uint32_t block_bits = __ffs(block_size) - 1, count = has_use ? team.count : 0;
  __syncthreads();
  for (uint32_t i = team.member; i < count; i += team.size) {
    const uint32_t within = i & (block_size - args.columns);
    team.transformed[i] = signed_sum(team.sums + i - within, args.columns, block_size, within);
  }
  __syncthreads();
  for (uint32_t i = team.member; i < count; i += team.size) {
    const float* column = team.transformed + (i & (block_size - 1));
    const uint32_t to = i >> block_bits;
    uint32_t phase = 0;  // to * from, modulo the blocks
    float rotated = 0;
#pragma unroll 4
    for (uint32_t from = 0; from < args.blocks; ++from) {
      rotated += cycle[phase] * column[from * block_size];
      phase = min(phase + to, phase + to - args.blocks);
    }
    team.results[i] += rotated * team.scales[i];
  }
}

}  // namespace finish

extern "C" __global__ void __launch_bounds__(block_threads, 4) finish_product(FinishArgs args) {
  using namespace finish;
  __shared__ float shared_cycle[block_threads];
  launch_dependents();
  const Team team(args);
  const bool to_residual = args.residual != nullptr, cycle_fits = args.blocks <= blockDim.x;
  float* out = (to_residual ? args.residual : args.values) + size_t{blockIdx.y} * args.uses.length;
  if (threadIdx.x < args.blocks) shared_cycle[threadIdx.x] = __ldg(args.mixer_cycle + threadIdx.x);
  for (uint32_t i = team.member; i < team.count; i += team.size) {
    team.results[i] = to_residual && team.index == 0 ? out[output_of(args, team, i)] : 0;
  }

  const uint32_t block_uses = to_residual ? args.uses.per_token : 1;
  for (uint32_t first = 0; first < block_uses; first += args.teams) {
    const uint32_t use = blockIdx.y * block_uses + first + team.index;
    const bool has_use = first + team.index < block_uses && start_use(args, team, use);
    wait_for_previous_kernel();
    if (has_use) load_sums(args, team, use);
    add_rotated(args, team, cycle_fits ? shared_cycle : args.mixer_cycle, has_use);
  }

  if (args.teams > 1) __syncthreads();
  float energy = 0, total = 0;
  for (uint32_t i = team.member; team.index == 0 && i < team.count; i += team.size) {
    float value = 0;
    for (uint32_t other = 0; other < args.teams; ++other) value += team.results[other * finish_arrays * team.count + i];
    out[output_of(args, team, i)] = value;
    energy += value * value;
    total += value;
  }
  if (!to_residual) return;
  write_energy(args.energy, blockIdx.y, blockIdx.x, gridDim.x, block_sum(energy),
               args.layer_norm != 0 ? block_sum(total) : 0);
}

}  // namespace hotrow::gpu
