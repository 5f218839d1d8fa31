// One token's product: select this block's rows, then sum them with dp4a.
#include "gpu/kernels/common.h"
#include "gpu/kernels/products.h"

namespace hotrow::gpu {
namespace gather {

constexpr uint32_t group_rows = 8;                     // share an int8 scale, and are loaded together
constexpr uint32_t row_lanes = gather_strip / 2 / 16;  // threads along a row, 16 bytes each
constexpr uint32_t teams = block_threads / row_lanes;  // groups in flight
constexpr uint32_t rounds = gather_rows / block_threads;
constexpr uint32_t warps = block_threads / warp_lanes;
constexpr uint32_t list_size = 2 * gather_rows;

struct __align__(16) Scaling {
  int words[group_rows / 4];
  float scale;
  int start;  // of each sum: cancels the levels' offset
};

// The selected coarse rows, padded to whole groups, then the fine ones.
struct Lists {
  __align__(16) uint16_t rows[list_size];
  float coefficients[list_size];
  Scaling scalings[list_size / group_rows];
  uint32_t counts[warp_lanes];  // for each warp's round: coarse rows in the low half, fine rows in the high
};

union Shared {
  Lists lists;
  __align__(16) float sums[teams][gather_strip];
};

// Rows are sorted from hot to cold, so the parts take turns at a warp's worth each.
__device__ __forceinline__ uint32_t row_at(uint32_t round) {
  return ((round * warps + threadIdx.x / warp_lanes) * gridDim.y + blockIdx.y) * warp_lanes + threadIdx.x % warp_lanes;
}

struct Groups {
  uint32_t coarse;
  uint32_t all;
};

// Lists the rows in a fixed order, so that runs repeat exactly. `planes` has a bit for each plane to read.
__device__ __forceinline__ Groups list_rows(const float (&coefficients)[rounds], const uint32_t (&planes)[rounds],
                                            Lists& lists, uint32_t& rows_read) {
  const uint32_t lane = threadIdx.x % warp_lanes, warp = threadIdx.x / warp_lanes;
  uint32_t earlier_in_warp[rounds];
#pragma unroll
  for (uint32_t round = 0; round < rounds; ++round) {
    const uint32_t coarse = __ballot_sync(all_lanes, planes[round] & 1),
                   fine = __ballot_sync(all_lanes, planes[round] & 2);
    const uint32_t below = (1U << lane) - 1;
    earlier_in_warp[round] = __popc(coarse & below) | __popc(fine & below) << 16;
    if (lane == 0) lists.counts[round * warps + warp] = __popc(coarse) | __popc(fine) << 16;
  }
  __syncthreads();
  const uint32_t count = lists.counts[lane];
  uint32_t running = count;
  for (uint32_t distance = 1; distance < warp_lanes; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(all_lanes, running, distance);
    if (lane >= distance) running += earlier;
  }
  const uint32_t totals = __shfl_sync(all_lanes, running, warp_lanes - 1);
  const uint32_t coarse_rows = totals & 0xFFFF, fine_rows = totals >> 16;
  const uint32_t coarse_groups = (coarse_rows + group_rows - 1) / group_rows, fine_start = coarse_groups * group_rows;
#pragma unroll
  for (uint32_t round = 0; round < rounds; ++round) {
    const uint32_t at = __shfl_sync(all_lanes, running - count, round * warps + warp) + earlier_in_warp[round];
    if ((planes[round] & 1) != 0) {
      lists.rows[at & 0xFFFF] = row_at(round);
      lists.coefficients[at & 0xFFFF] = coefficients[round];
    }
    if ((planes[round] & 2) != 0) {
      lists.rows[fine_start + (at >> 16)] = row_at(round);
      lists.coefficients[fine_start + (at >> 16)] = coefficients[round] * codes::fine_scale;
    }
  }
  __syncthreads();

  const Groups groups{coarse_groups, coarse_groups + (fine_rows + group_rows - 1) / group_rows};
  if (const uint32_t first = threadIdx.x * group_rows; threadIdx.x < groups.all) {
    const uint32_t end = threadIdx.x < coarse_groups ? coarse_rows : fine_start + fine_rows;
    float values[group_rows];
#pragma unroll
    for (uint32_t i = 0; i < group_rows; ++i) {
      values[i] = first + i < end ? lists.coefficients[first + i] : 0;
      if (first + i >= end) lists.rows[first + i] = lists.rows[first];
    }
    Scaling scaling;
    const Quantized quantized = quantize(values, scaling.words);
    scaling.scale = quantized.scale;
    scaling.start = float_sum_start - codes::level_offset * quantized.total;
    lists.scalings[threadIdx.x] = scaling;
  }
  __syncthreads();
  rows_read = coarse_rows + fine_rows;
  return groups;
}

// sums[8q + 4h + e] is for nibble h of byte e of the thread's word q.
__device__ __forceinline__ void add_group(const uint8_t* column, uint32_t row_bytes, const ByteTable& table,
                                          const Lists& lists, uint32_t group, float (&sums)[32]) {
  const uint4 packed_rows = reinterpret_cast<const uint4*>(lists.rows)[group];
  const uint32_t pairs[4] = {packed_rows.x, packed_rows.y, packed_rows.z, packed_rows.w};
  uint32_t words[group_rows][4];
#pragma unroll
  for (uint32_t r = 0; r < group_rows; ++r) {
    const uint32_t row = pairs[r / 2] >> (r % 2 * 16) & 0xFFFF;
    const uint4 loaded = __ldcs(reinterpret_cast<const uint4*>(column + row * row_bytes));
    words[r][0] = loaded.x, words[r][1] = loaded.y, words[r][2] = loaded.z, words[r][3] = loaded.w;
  }
  const Scaling scaling = lists.scalings[group];
#pragma unroll
  for (int q = 0; q < 4; ++q) {
    uint32_t first[8], second[8];
    const auto word = [&](int r) { return code_word(q, words[r][q], words[r][(q + 3) % 4]); };
    interleave_levels({word(0), word(1), word(2), word(3)}, table, first);
    interleave_levels({word(4), word(5), word(6), word(7)}, table, second);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int sum = __dp4a(static_cast<int>(second[i]), scaling.words[1],
                             __dp4a(static_cast<int>(first[i]), scaling.words[0], scaling.start));
      sums[8 * q + i] += float_of_sum(sum) * scaling.scale;
    }
  }
}

}  // namespace gather

extern "C" __global__ void __launch_bounds__(block_threads, 3) gather_rows_int8(GatherArgs args) {
  using namespace gather;
  __shared__ Shared shared;
  const uint32_t use = blockIdx.z, row_bytes = args.uses.length / 2, first_output = blockIdx.x * gather_strip;
  const uint32_t outputs = min(gather_strip, args.uses.length - first_output);
  launch_dependents();

  // Without a router the matrix is known already, so its rows' constants load while the input is still being made.
  if (args.uses.choices != nullptr) wait_for_previous_kernel();
  const MatrixView matrix = matrix_of(args.uses, use);
  const uint32_t rows = max(matrix.rows[0], matrix.rows[1]);
  uint32_t inputs[rounds], constants[rounds];
#pragma unroll
  for (uint32_t round = 0; round < rounds; ++round) {
    const uint32_t row = row_at(round);
    inputs[round] = row < rows ? __ldg(matrix.row_input + row) : 0;
    constants[round] = row < rows ? __ldg(matrix.row_mean + row) | uint32_t{__ldg(matrix.row_scale + row)} << 16 : 0;
    if (row < min(args.prefetch_rows, matrix.rows[0])) {
      prefetch_to_l2(matrix.planes[0] + row * row_bytes + first_output / 2, outputs / 2);
    }
  }
  wait_for_previous_kernel();

  const InputRow input(args.input, use / args.input.uses_per_row);
  float coefficients[rounds];
#pragma unroll
  for (uint32_t round = 0; round < rounds; ++round) {
    coefficients[round] = (input[inputs[round]] - from_bfloat(constants[round])) * from_bfloat(constants[round] >> 16);
  }
  const float factor = threshold_factor_of(args.selection, args.uses, use);
  uint32_t planes[rounds];
#pragma unroll
  for (uint32_t round = 0; round < rounds; ++round) {
    const uint32_t row = row_at(round);
    const float size = fabsf(coefficients[round]);
    uint32_t wanted = (size < matrix.thresholds[0] * factor ? 0 : 1) | (size < matrix.thresholds[1] * factor ? 0 : 2);
    if (args.selection.replay != nullptr && row < rows) wanted = args.selection.replay[use * args.input.width + row];
    planes[round] = wanted & ((row < matrix.rows[0] ? 1 : 0) | (row < matrix.rows[1] ? 2 : 0));
  }
  uint32_t rows_read = 0;
  const Groups groups = list_rows(coefficients, planes, shared.lists, rows_read);
  if (groups.all == 0) return;

  const uint32_t lane = threadIdx.x % row_lanes, team = threadIdx.x / row_lanes;
  const bool active = lane * 32 < outputs;
  float sums[32] = {};
  for (uint32_t group = team; active && group < groups.all; group += teams) {
    const bool fine = group >= groups.coarse;
    add_group((fine ? matrix.planes[1] : matrix.planes[0]) + first_output / 2 + lane * 16, row_bytes, table_of(fine),
              shared.lists, group, sums);
  }
  __syncthreads();
#pragma unroll
  for (uint32_t i = 0; i < 8; ++i) {
    if (!active) continue;
    *reinterpret_cast<float4*>(&shared.sums[team][outputs_of_word(4 * lane + i / 2, i % 2, outputs)]) =
        make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
  }
  __syncthreads();
  for (uint32_t n = threadIdx.x; n < outputs; n += block_threads) {
    float total = 0;
#pragma unroll
    for (uint32_t other = 0; other < teams; ++other) total += shared.sums[other][n];
    shared.sums[0][n] = total;
  }
  hadamard_chunks(shared.sums[0], outputs, args.chunk);
  for (uint32_t n = threadIdx.x; n < outputs; n += block_threads) {
    atomicAdd(args.sums + use * args.uses.length + first_output + n,
              static_cast<unsigned long long>(__float2ll_rn(shared.sums[0][n] * fixed_point_one)));
  }
  if (threadIdx.x == 0) atomicAdd(args.selection.bytes_read, static_cast<unsigned long long>(rows_read) * outputs / 2);
}

}  // namespace hotrow::gpu
