// Products with stored weights: dot products for a few tokens, and a dp4a GEMM for many.
#include "gpu/kernels/blocks.h"
#include "gpu/kernels/stored_parts.h"

namespace hotrow::gpu {
namespace stored {

constexpr uint32_t step_groups = block_threads / stored_tile;  // each thread unpacks one group a step
constexpr uint32_t stride = stored_tile + 4;

// One operand's tile, with rows or uses along the last axis.
struct Tile {
  __align__(16) int words[8 * step_groups][stride];  // four levels, four int8 inputs, or one float
  __align__(16) float scales[2 * step_groups][stride];
  __align__(16) float shifts[2 * step_groups][stride];  // for an input, its totals
};

__device__ __forceinline__ void unpack_step(const StoredPart& part, const uint8_t* row, const InputGroup* input,
                                            uint32_t group, uint32_t count, Tile& weights, Tile& inputs) {
  const uint32_t column = threadIdx.x / step_groups, entry = threadIdx.x % step_groups;
  const blocks::Group w = group < count ? blocks::read_any_group(part.type, row, group) : blocks::Group{};
  const InputGroup x = group < count ? input[group] : InputGroup{};
#pragma unroll
  for (uint32_t i = 0; i < 8; ++i) {
    weights.words[8 * entry + i][column] = w.levels[i];
    inputs.words[8 * entry + i][column] = x.words[i];
  }
#pragma unroll
  for (uint32_t half = 0; half < 2; ++half) {
    weights.scales[2 * entry + half][column] = w.scales[half];
    weights.shifts[2 * entry + half][column] = w.shifts[half];
    inputs.scales[2 * entry + half][column] = x.scale;
    inputs.shifts[2 * entry + half][column] = x.totals[half];
  }
}

// A thread has four uses by four outputs.
__device__ __forceinline__ void multiply_step(const Tile& weights, const Tile& inputs, float (&sums)[4][4]) {
  const uint32_t use = threadIdx.x / 16 * 4, output = threadIdx.x % 16 * 4;
#pragma unroll 2
  for (uint32_t run = 0; run < 2 * step_groups; ++run) {
    int totals[4][4];
#pragma unroll
    for (uint32_t q = 0; q < 4; ++q) {
      int w[4], x[4];
      load_four<int, int4>(&weights.words[4 * run + q][output], w);
      load_four<int, int4>(&inputs.words[4 * run + q][use], x);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        totals[i / 4][i % 4] = __dp4a(w[i % 4], x[i / 4], q == 0 ? float_sum_start : totals[i / 4][i % 4]);
    }
    float scales[4], shifts[4], input_scales[4], input_totals[4];
    load_four<float, float4>(&weights.scales[run][output], scales);
    load_four<float, float4>(&weights.shifts[run][output], shifts);
    load_four<float, float4>(&inputs.scales[run][use], input_scales);
    load_four<float, float4>(&inputs.shifts[run][use], input_totals);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      sums[i / 4][i % 4] += float_of_sum(totals[i / 4][i % 4]) * scales[i % 4] * input_scales[i / 4] +
                            shifts[i % 4] * input_totals[i / 4];
    }
  }
}

__device__ __forceinline__ void load_float_step(const StoredPart& part, const uint8_t* row, const float* input,
                                                uint32_t first, uint32_t width, Tile& weights, Tile& inputs) {
  for (uint32_t k = threadIdx.x % step_groups; k < group_inputs; k += step_groups) {
    weights.words[k][threadIdx.x / step_groups] =
        __float_as_int(first + k < width ? blocks::read_float(part.type, row, first + k) : 0);
    inputs.words[k][threadIdx.x / step_groups] = __float_as_int(input[first + k]);
  }
}

__device__ __forceinline__ void multiply_float_step(const Tile& weights, const Tile& inputs, float (&sums)[4][4]) {
#pragma unroll 8
  for (uint32_t k = 0; k < group_inputs; ++k) {
    int w[4], x[4];
    load_four<int, int4>(&weights.words[k][threadIdx.x % 16 * 4], w);
    load_four<int, int4>(&inputs.words[k][threadIdx.x / 16 * 4], x);
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += __int_as_float(w[i % 4]) * __int_as_float(x[i / 4]);
  }
}

}  // namespace stored

// Eight threads make a group.
extern "C" __global__ void __launch_bounds__(block_threads) prepare_input(PrepareArgs args) {
  launch_dependents();
  prefetch_norm(args.input);
  wait_for_previous_kernel();
  const uint32_t word = blockIdx.x * block_threads + threadIdx.x;
  InputElement elements[4];
#pragma unroll
  for (uint32_t i = 0; i < 4; ++i)
    elements[i] = load_element(args.input, blockIdx.y, min(4 * word + i, args.input.width - 1));
  const InputRow input(args.input, blockIdx.y);
  float values[4], largest = 0;
#pragma unroll
  for (uint32_t i = 0; i < 4; ++i) {
    values[i] = 4 * word + i < args.input.width ? input(elements[i]) : 0;
    largest = fmaxf(largest, magnitude(values[i]));
  }
  for (int distance = 1; distance < 8; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(all_lanes, largest, distance));
  const float inverse = 127 / fmaxf(largest, 1e-30F);
  uint32_t bytes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) bytes |= static_cast<uint32_t>(__float2int_rn(values[i] * inverse) & 255) << 8 * i;
  int total = __dp4a(static_cast<int>(bytes), 0x01010101, 0);
  for (int distance = 1; distance < 4; distance *= 2) total += __shfl_xor_sync(all_lanes, total, distance);
  const int both_halves = total + __shfl_xor_sync(all_lanes, total, 4);
  if (word / 8 >= args.out.count) return;

  const size_t first = size_t{blockIdx.y} * args.out.count;
  InputGroup& group = args.out.groups[first + word / 8];
  group.words[word % 8] = static_cast<int>(bytes);
  if (word % 4 == 0) group.totals[word % 8 / 4] = largest / 127 * static_cast<float>(total);
  if (word % 8 == 0) group.scale = largest / 127;
  if (word % 8 == 0) group.total = largest / 127 * static_cast<float>(both_halves);
  if (args.out.floats == nullptr) return;
  reinterpret_cast<float4*>(args.out.floats)[8 * first + word] =
      make_float4(values[0], values[1], values[2], values[3]);
}

extern "C" __global__ void __launch_bounds__(dot_threads, 4) dot_stored_int8(StoredArgs args) {
  constexpr uint32_t rows = dot_rows / (dot_threads / warp_lanes);
  const uint32_t use = blockIdx.y, block_first = blockIdx.x * dot_rows,
                 first = block_first + threadIdx.x / warp_lanes * rows;
  if (args.choices != nullptr) wait_for_previous_kernel();
  const StoredPart part =
      args.views[args.choices != nullptr ? args.choices[use].expert : use % args.heads].parts[blockIdx.z];
  const uint32_t block_bytes =
      block_first < part.outputs ? min(dot_rows, part.outputs - block_first) * part.row_bytes : 0;
  if (args.choices == nullptr) prefetch_rows(part, block_first, block_bytes);
  wait_then_launch_dependents();
  if (first >= part.outputs) return;
  float sums[rows];
  blocks::dot_rows(part, first, args.input, use / args.input.uses_per_row, sums);
  write_warp_outputs(args, part, use, first, sums);
  if (threadIdx.x == 0) atomicAdd(args.bytes_read, static_cast<unsigned long long>(block_bytes));
}

extern "C" __global__ void __launch_bounds__(block_threads, 2) gemm_stored_int8(StoredArgs args) {
  using namespace stored;
  __shared__ Tile weights, inputs;
  const uint32_t expert = blockIdx.z / args.parts, first_row = blockIdx.x * stored_tile,
                 first_use = blockIdx.y * stored_tile;
  const UseList list(args.counts, args.lists, args.tokens, expert, args.heads);
  const uint32_t uses = list.size;
  const StoredPart part = part_of_block(args);
  if (first_use >= uses || first_row >= part.outputs) return;
  // Entries past the end repeat the last, as rows do.
  const auto use_at = [&](uint32_t entry) { return list[min(first_use + entry, uses - 1)]; };
  const uint32_t column = threadIdx.x / step_groups, count = args.input.count;
  const uint8_t* row = part.rows + size_t{min(first_row + column, part.outputs - 1)} * part.row_bytes;
  const size_t first_group = size_t{use_at(column) / args.input.uses_per_row} * count;
  const bool floats = is_float(part.type), idle = first_use + threadIdx.x / 16 * 4 >= uses;
  float sums[4][4] = {};
  for (uint32_t group = 0; group < count; group += floats ? 1 : step_groups) {
    __syncthreads();
    if (floats) {
      load_float_step(part, row, args.input.floats + first_group * group_inputs, group * group_inputs, args.input.width,
                      weights, inputs);
    } else {
      unpack_step(part, row, args.input.groups + first_group, group + threadIdx.x % step_groups, count, weights,
                  inputs);
    }
    __syncthreads();
    if (!idle) floats ? multiply_float_step(weights, inputs, sums) : multiply_step(weights, inputs, sums);
  }
#pragma unroll
  for (uint32_t i = 0; i < 16; ++i) {
    const uint32_t entry = threadIdx.x / 16 * 4 + i / 4;
    if (first_use + entry < uses)
      write_output(args, part, use_at(entry), first_row + threadIdx.x % 16 * 4 + i % 4, sums[i / 4][i % 4]);
  }
  if (threadIdx.x != 0) return;
  const unsigned long long rows = min(stored_tile, part.outputs - first_row) * min(stored_tile, uses - first_use);
  atomicAdd(args.bytes_read, rows * part.row_bytes);
}

extern "C" __global__ void take_host_outputs(StoredArgs args) {
  const uint32_t output = blockIdx.x * blockDim.x + threadIdx.x;
  const size_t at = size_t{blockIdx.y} * args.stride + output;
  if (output >= args.views->outputs && output < args.outputs) args.out[at] = args.host_outputs[at];
}

}  // namespace hotrow::gpu
