// One use's product: select this block's rows, then sum them with dp4a.
#include "gpu/kernels/levels.h"
#include "gpu/kernels/products.h"
#include "gpu/kernels/selection.h"

namespace hotrow::gpu {
namespace gather {

constexpr uint32_t group_rows = 8;                          // share an int8 scale, and are loaded together
constexpr uint32_t row_lanes = gather_strip / codes::ring;  // threads along a row
constexpr uint32_t teams = gather_threads / row_lanes;      // groups in flight
constexpr uint32_t rounds = gather_rows / gather_threads;
constexpr uint32_t warps = gather_threads / warp_lanes;
constexpr uint32_t list_size = 2 * gather_rows;
static_assert(gather_threads == gather_strip && list_size / group_rows <= gather_threads);

struct __align__(16) Scaling {
  int words[group_rows / 4];
  float scale;
  int start;  // of each sum: cancels the levels' offset
};

// A number under 4,096 for each code.
using PerCode = unsigned long long;
__device__ __forceinline__ PerCode for_code(uint32_t code, uint32_t number) { return PerCode{number} << 12 * code; }
__device__ __forceinline__ uint32_t of_code(PerCode numbers, uint32_t code) { return numbers >> 12 * code & 4095; }
static_assert(gather_rows < 4096 && codes::run_step % warp_lanes == 0);

// The selected rows of each code in turn, padded to whole groups.
struct Lists {
  __align__(16) uint16_t rows[list_size];
  __align__(16) float coefficients[list_size];  // free again once the scalings are made
  Scaling scalings[list_size / group_rows];
  PerCode counts[warps];
  RunTable runs;  // whose steps are groups
};
static_assert(list_size >= warps / 2 * gather_strip);

// Rows are sorted from hot to cold, so the parts take turns at a warp's worth each.
__device__ __forceinline__ uint32_t first_row_of(uint32_t round) {
  return ((round * warps + threadIdx.x / warp_lanes) * gridDim.y + blockIdx.y) * warp_lanes;
}
__device__ __forceinline__ uint32_t row_at(uint32_t round) { return first_row_of(round) + threadIdx.x % warp_lanes; }

// A thread's rows.
struct Candidates {
  float coefficients[rounds];
  uint32_t planes[rounds];  // a bit for each plane to read
};

__device__ __forceinline__ Candidates select_rows(const GatherArgs& args, const MatrixView& matrix,
                                                  const RowConstants (&constants)[rounds]) {
  const uint32_t use = blockIdx.z, input_row = use / args.input.uses_per_row;
  const uint32_t rows = max(matrix.rows[0], matrix.rows[1]);
  Candidates candidates = {};
  if (first_row_of(0) >= rows) return candidates;
  InputElement elements[rounds];
#pragma unroll
  for (uint32_t round = 0; round < rounds; ++round)
    elements[round] = load_element(args.input, input_row, constants[round].input);
  const ThresholdFactor pending_factor(args.selection, args.uses, use);
  const InputRow input(args.input, input_row);
  const float factor = pending_factor.value();
#pragma unroll
  for (uint32_t round = 0; round < rounds; ++round) {
    if (first_row_of(round) >= rows) break;
    const uint32_t row = row_at(round);
    const float coefficient = constants[round].coefficient(input(elements[round]));
    candidates.coefficients[round] = coefficient;
    candidates.planes[round] = planes_to_read(args.selection, matrix, use * args.input.width, row, coefficient, factor);
  }
  return candidates;
}

// Lists the rows in a fixed order, so that runs repeat exactly. A warp's rows of one round have one code in each plane.
// Returns the bits that one output has in them.
__device__ __forceinline__ uint32_t list_rows(const MatrixView& matrix, uint32_t length, const Candidates& candidates,
                                              Lists& lists) {
  const uint32_t lane = threadIdx.x % warp_lanes, warp = threadIdx.x / warp_lanes, below = (1U << lane) - 1;
  const auto code_in = [&](uint32_t round, uint32_t plane) {
    return matrix.runs.code_at(static_cast<codes::Plane>(plane), first_row_of(round));
  };
  uint32_t earlier_in_warp[rounds][2];
  PerCode count = 0;
#pragma unroll
  for (uint32_t i = 0; i < 2 * rounds; ++i) {
    const uint32_t round = i / 2, plane = i % 2,
                   votes = __ballot_sync(all_lanes, candidates.planes[round] >> plane & 1);
    earlier_in_warp[round][plane] = of_code(count, code_in(round, plane)) + __popc(votes & below);
    count += for_code(code_in(round, plane), __popc(votes));
  }
  if (lane == 0) lists.counts[warp] = count;
  __syncthreads();
  PerCode totals = 0, earlier = 0;
#pragma unroll
  for (uint32_t other = 0; other < warps; ++other) {
    earlier = other == warp ? totals : earlier;
    totals += lists.counts[other];
  }
  PerCode starts = 0;
  uint32_t groups = 0, bits = 0;
  uint32_t end = 0;  // of the rows of the code that this thread's group has
  for_each_code([&](auto tag) {
    using Tag = decltype(tag);
    const uint32_t rows = of_code(totals, Tag::code);
    end = threadIdx.x >= groups ? groups * group_rows + rows : end;
    starts += for_code(Tag::code, groups);
    groups += (rows + group_rows - 1) / group_rows;
    bits += rows * Tag::bits;
    if (threadIdx.x != 0) return;
    lists.runs.origins[Tag::code] = origin_of(matrix, Tag::code, length);
    lists.runs.ends[Tag::code] = groups;
  });
#pragma unroll
  for (uint32_t i = 0; i < 2 * rounds; ++i) {
    const uint32_t round = i / 2, plane = i % 2;
    if ((candidates.planes[round] >> plane & 1) == 0) continue;
    const codes::Code code = code_in(round, plane);
    const uint32_t at = of_code(starts, code) * group_rows + of_code(earlier, code) + earlier_in_warp[round][plane];
    lists.rows[at] = row_at(round);
    lists.coefficients[at] = candidates.coefficients[round] * (plane == codes::fine ? codes::fine_scale : 1);
  }
  __syncthreads();

  if (const uint32_t first = threadIdx.x * group_rows; threadIdx.x < groups) {
    float values[group_rows];
#pragma unroll
    for (uint32_t i = 0; i < group_rows; ++i) values[i] = first + i < end ? lists.coefficients[first + i] : 0;
    for (uint32_t i = end; i < first + group_rows; ++i) lists.rows[i] = lists.rows[first];
    Scaling scaling;
    const Quantized quantized = quantize(values, scaling.words);
    scaling.scale = quantized.scale;
    scaling.start = float_sum_start - codes::level_offset * quantized.total;
    lists.scalings[threadIdx.x] = scaling;
  }
  __syncthreads();
  return bits;
}

// sums[4i + e] is for weight i of chain e of the thread's ring.
template <codes::Code Code>
__device__ __forceinline__ void add_group(const RingColumn<Code>& column, const Lists& lists, uint32_t group,
                                          float (&sums)[32]) {
  const uint4 packed_rows = reinterpret_cast<const uint4*>(lists.rows)[group];
  const uint32_t pairs[4] = {packed_rows.x, packed_rows.y, packed_rows.z, packed_rows.w};
  Ring rings[group_rows];
#pragma unroll
  for (uint32_t r = 0; r < group_rows; ++r) rings[r] = column.load(pairs[r / 2] >> (r % 2 * 16) & 0xFFFF);
  const Scaling scaling = lists.scalings[group];
#pragma unroll
  for (int q = 0; q < 4; ++q) {
    uint32_t first[8], second[8];
    interleave_levels<Code>(rings, q, first);
    interleave_levels<Code>(rings + 4, q, second);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int sum = __dp4a(static_cast<int>(second[i]), scaling.words[1],
                             __dp4a(static_cast<int>(first[i]), scaling.words[0], scaling.start));
      sums[8 * q + i] += float_of_sum(sum) * scaling.scale;
    }
  }
}

// The block's total for the output threadIdx.x. A warp's two teams first share their sums out, and then half of the
// warps pass theirs to the other half.
__device__ __forceinline__ float total_over_teams(const float (&sums)[32], uint32_t outputs, float* exchange) {
  const uint32_t lane = threadIdx.x % row_lanes, warp = threadIdx.x / warp_lanes;
  const bool second_team = threadIdx.x / row_lanes % 2 != 0;
  float kept[16];
#pragma unroll
  for (uint32_t i = 0; i < 16; ++i) {
    kept[i] = (second_team ? sums[16 + i] : sums[i]) +
              __shfl_xor_sync(all_lanes, second_team ? sums[i] : sums[16 + i], row_lanes);
  }
#pragma unroll
  for (uint32_t turn = 0; turn < 2; ++turn) {
    if (lane * 32 < outputs && warp / (warps / 2) != turn) {
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i) {
        add_four(
            exchange + warp % (warps / 2) * gather_strip + outputs_of_ring(lane, (second_team ? 4 : 0) + i, outputs),
            turn > 0, make_float4(kept[4 * i], kept[4 * i + 1], kept[4 * i + 2], kept[4 * i + 3]));
      }
    }
    __syncthreads();
  }
  float total = 0;
#pragma unroll
  for (uint32_t row = 0; row < warps / 2; ++row) total += exchange[row * gather_strip + threadIdx.x];
  return total;
}

// The Hadamard transform of each chunk, with a value in each thread.
__device__ __forceinline__ float hadamard(float value, uint32_t chunk, float* exchange) {
  exchange[threadIdx.x] = warp_hadamard(value);
  __syncthreads();
  const uint32_t within = threadIdx.x & (chunk - warp_lanes);
  return signed_sum(exchange + threadIdx.x - within, warp_lanes, chunk, within);
}

// Where launches overlap, a multiprocessor keeps the registers for a block of finish_product too. On sm_120 the
// loop over rows would spill for that.
#if __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
constexpr uint32_t bound_threads = gather_threads + 128;
#else
constexpr uint32_t bound_threads = gather_threads;
#endif

}  // namespace gather

extern "C" __global__ void __launch_bounds__(gather::bound_threads, 1) gather_rows_int8(GatherArgs args) {
  using namespace gather;
  __shared__ Lists lists;
  const uint32_t use = blockIdx.z, first_output = blockIdx.x * gather_strip;
  const uint32_t outputs = min(gather_strip, args.uses.length - first_output);

  // Where the matrix is known already, its rows' constants load while the input is still being made.
  if (args.awaits_router != 0) wait_for_previous_kernel();
  const MatrixView matrix = matrix_of(args.uses, use);
  RowConstants constants[rounds];
#pragma unroll
  for (uint32_t round = 0; round < rounds; ++round) constants[round] = RowConstants(matrix, row_at(round));
  prefetch_norm(args.input);
#pragma unroll
  for (uint32_t round = 0; round < rounds; ++round) {
    if (row_at(round) >= min(args.prefetch_rows, matrix.rows[0])) break;
    prefetch_coarse_row(matrix, args.uses.length, row_at(round), first_output, outputs);
  }
  wait_then_launch_dependents();
  if (args.uses.is_absent_expert(matrix)) return;

  const unsigned long long bits = list_rows(matrix, args.uses.length, select_rows(args, matrix, constants), lists);
  if (threadIdx.x == 0) atomicAdd(args.selection.bytes_read, bits * outputs / 8);
  const uint32_t lane = threadIdx.x % row_lanes;
  float sums[32] = {};
  uint32_t group = lane * codes::ring < outputs ? threadIdx.x / row_lanes : list_size;
  for_each_code([&](auto tag) {
    constexpr codes::Code code = decltype(tag)::code;
    const RingColumn<code> column(lists.runs.origins[code], args.uses.length, first_output / codes::ring + lane);
    for (; group < lists.runs.ends[code]; group += teams) add_group(column, lists, group, sums);
  });
  const float total = hadamard(total_over_teams(sums, outputs, lists.coefficients), args.chunk, lists.coefficients);
  if (threadIdx.x < outputs) args.sums.at(blockIdx.y, use, args.uses.length)[first_output + threadIdx.x] = total;
}

}  // namespace hotrow::gpu
