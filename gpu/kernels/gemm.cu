// A batch's product: each tile of weights is unpacked once into shared memory, for dp4a over many tokens.
#include "gpu/kernels/levels.h"
#include "gpu/kernels/products.h"
#include "gpu/kernels/selection.h"

namespace hotrow::gpu {
namespace gemm {

constexpr uint32_t step_rows = 2 * coefficient_rows;
constexpr uint32_t step_quads = step_rows / 4;

struct Shared {
  __align__(16) int weights[step_quads][codes::tile];  // four rows' weights in each, in half levels
  __align__(16) int coefficients[gemm_uses][step_quads];
  float scales[gemm_uses][2];
  int uses[gemm_uses];  // negative past the end
  __align__(16) float sums[gemm_uses][codes::tile];
};

// The rows whose two planes are read as one, in the coarse pass.
__device__ __forceinline__ uint32_t merged_rows(const MatrixView& matrix, const Coefficients& coefficients) {
  return coefficients.merge != 0 ? min(matrix.rows[0], matrix.rows[1]) : 0;
}

// Of four rows from `first`. Those from `rows` on are zero.
__device__ __forceinline__ void load_levels(const MatrixView& matrix, codes::Plane plane, uint32_t first, uint32_t rows,
                                            uint32_t length, uint32_t ring, uint32_t (&levels)[4][8]) {
  const codes::Code code = matrix.runs.code_at(plane, first);
  const uint32_t bits = codes::bits_of(code), before = matrix.runs.bits_before(plane, first);
  const uint8_t* column = (plane == codes::coarse ? matrix.planes[0] : matrix.planes[1]) + ring * 4 * bits;
  RingPlace places[4];
#pragma unroll
  for (uint32_t i = 0; i < 4; ++i)
    places[i] = {first + i < rows ? column + (before + i * bits) * (length / 8) : nullptr, code};
  interleave_rings(places, levels);
}

// A thread takes a ring of four rows.
__device__ __forceinline__ void unpack_step(const MatrixView& matrix, codes::Plane plane, uint32_t merged,
                                            uint32_t first_row, uint32_t length, Shared& shared) {
  const uint32_t ring = threadIdx.x % 4, quad = threadIdx.x / 4, row = first_row + 4 * quad;
  const uint32_t outputs = min(uint32_t{codes::tile}, length - blockIdx.x * uint32_t{codes::tile});
  if (quad >= step_quads || ring * codes::ring >= outputs) return;
  const auto weights_at = [&](uint32_t i) { return &shared.weights[quad][outputs_of_ring(ring, i, outputs)]; };
  uint32_t levels[4][8];
  load_levels(matrix, plane, row, plane == codes::coarse ? matrix.rows[0] : matrix.rows[1], length,
              4 * blockIdx.x + ring, levels);
#pragma unroll
  for (uint32_t i = 0; i < codes::chain; ++i) {
    const auto level = [&](uint32_t e) { return static_cast<int>(levels[i / 2][i % 2 * 4 + e]); };
    *reinterpret_cast<int4*>(weights_at(i)) = make_int4(level(0), level(1), level(2), level(3));
  }
  load_levels(matrix, codes::fine, row, plane == codes::coarse ? merged : 0, length, 4 * blockIdx.x + ring, levels);
  // Two fine levels make half a level. Ties go by the coarse level: a bias would all land on one output.
  static_assert(codes::fine_scale == 0.25F);
  constexpr uint32_t ones = 0x01010101;
#pragma unroll
  for (uint32_t i = 0; i < codes::chain; ++i) {
    int first[4];
    load_four<int, int4>(weights_at(i), first);
    const auto level = [&](uint32_t e) {
      const uint32_t coarse = first[e], rest = levels[i / 2][i % 2 * 4 + e];
      return static_cast<int>(
          signed_levels(2 * coarse + ((rest + (coarse & ones)) >> 1 & 127 * ones), 5 * codes::level_offset / 2));
    };
    *reinterpret_cast<int4*>(weights_at(i)) = make_int4(level(0), level(1), level(2), level(3));
  }
}

__device__ __forceinline__ void load_coefficients(const Coefficients& all, uint32_t plane, uint32_t first_row,
                                                  Shared& shared) {
  const uint32_t entry = threadIdx.x / 4, half = threadIdx.x / 2 % 2, first_word = threadIdx.x % 2 * 4;
  const size_t use = max(shared.uses[entry], shared.uses[0]);  // a spare entry repeats the first use
  const CoefficientGroup& group = all.groups[(2 * use + plane) * all.count + first_row / coefficient_rows + half];
#pragma unroll
  for (uint32_t i = first_word; i < first_word + 4; ++i) shared.coefficients[entry][8 * half + i] = group.words[i];
  if (first_word == 0) shared.scales[entry][half] = group.scale / 2;
}

// A thread has 4 uses by 8 outputs: a run of 4 in each half of the tile.
__device__ __forceinline__ void multiply_step(const Shared& shared, float (&sums)[4][8]) {
  const uint32_t first_use = threadIdx.x / 16 * 4, first_output = threadIdx.x % 16 * 4;
#pragma unroll
  for (uint32_t half = 0; half < 2; ++half) {
    int totals[4][8];
#pragma unroll
    for (uint32_t q = 0; q < 8; ++q) {
      const int4 low = *reinterpret_cast<const int4*>(&shared.weights[8 * half + q][first_output]);
      const int4 high = *reinterpret_cast<const int4*>(&shared.weights[8 * half + q][first_output + codes::tile / 2]);
      const int weights[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (uint32_t u = 0; u < 4; ++u) {
        const int coefficients = shared.coefficients[first_use + u][8 * half + q];
#pragma unroll
        for (int n = 0; n < 8; ++n)
          totals[u][n] = __dp4a(weights[n], coefficients, q == 0 ? float_sum_start : totals[u][n]);
      }
    }
#pragma unroll
    for (uint32_t u = 0; u < 4; ++u) {
#pragma unroll
      for (int n = 0; n < 8; ++n) sums[u][n] += float_of_sum(totals[u][n]) * shared.scales[first_use + u][half];
    }
  }
}

}  // namespace gemm

// A warp for each group of rows.
extern "C" __global__ void __launch_bounds__(block_threads) quantize_coefficients(QuantizeArgs args) {
  const uint32_t use = blockIdx.y, input_row = use / args.input.uses_per_row, lane = threadIdx.x % warp_lanes;
  const uint32_t row = blockIdx.x * block_threads + threadIdx.x, group = row / coefficient_rows;
  launch_dependents();
  if (args.uses.choices != nullptr) wait_for_previous_kernel();
  const MatrixView matrix = matrix_of(args.uses, use);
  const RowConstants constants(matrix, row);
  prefetch_norm(args.input);
  wait_for_previous_kernel();
  const InputElement element = load_element(args.input, input_row, constants.input);
  const ThresholdFactor factor(args.selection, args.uses, use);
  const float coefficient = constants.coefficient(InputRow(args.input, input_row)(element));
  const uint32_t planes =
      planes_to_read(args.selection, matrix, use * args.input.width, row, coefficient, factor.value());
#pragma unroll
  for (uint32_t plane = 0; plane < 2; ++plane) {
    if (row / gemm::step_rows * gemm::step_rows >= matrix.rows[plane]) continue;
    const bool in_this_plane = plane == codes::coarse || row >= gemm::merged_rows(matrix, args.out);
    const float value = (planes >> plane & 1) != 0 && in_this_plane ? coefficient : 0,
                largest = warp_max(magnitude(value));
    const int level = __float2int_rn(value * (127 / fmaxf(largest, 1e-30F))), total = warp_sum(level);
    CoefficientGroup& out = args.out.groups[(2 * size_t{use} + plane) * args.out.count + group];
    reinterpret_cast<int8_t*>(out.words)[lane] = static_cast<int8_t>(level);
    if (lane > 0) continue;
    out.scale = largest / 127 * (plane == codes::fine ? codes::fine_scale : 1);
    out.total = total;
  }
  const auto bits_in = [&](codes::Plane plane) {
    return (planes >> plane & 1) * codes::bits_of(matrix.runs.code_at(plane, row));
  };
  const auto bits =
      static_cast<unsigned long long>(block_sum(static_cast<float>(bits_in(codes::coarse) + bits_in(codes::fine))));
  if (threadIdx.x == 0) atomicAdd(args.selection.bytes_read, bits * args.uses.length / 8);
}

// Each warp takes a run of the uses. It counts its expert's, and then lists them after those of the warps before.
extern "C" __global__ void __launch_bounds__(block_threads) group_uses(GroupUsesArgs args) {
  __shared__ uint32_t counts[block_threads / warp_lanes];
  launch_dependents();
  wait_for_previous_kernel();
  const uint32_t lane = threadIdx.x % warp_lanes, warp = threadIdx.x / warp_lanes;
  const uint32_t run = (args.uses + blockDim.x - 1) / blockDim.x * warp_lanes, start = warp * run;
  const auto is_mine = [&](uint32_t use) { return use < args.uses && args.choices[use].expert == blockIdx.x; };
  uint32_t count = 0;
#pragma unroll 8
  for (uint32_t first = start; first < start + run; first += warp_lanes) count += is_mine(first + lane) ? 1 : 0;
  count = warp_sum(count);
  if (lane == 0) counts[warp] = count;
  __syncthreads();
  uint32_t listed = warp_sum(lane < warp ? counts[lane] : 0);
  const uint32_t end = listed + count;
  if (threadIdx.x == blockDim.x - 1) args.counts[blockIdx.x] = end;
  for (uint32_t use = start + lane; listed < end; use += warp_lanes) {
    const bool mine = is_mine(use);
    const uint32_t votes = __ballot_sync(all_lanes, mine);
    if (mine) args.lists[blockIdx.x * args.tokens + listed + __popc(votes & ((1U << lane) - 1))] = use;
    listed += __popc(votes);
  }
}

extern "C" __global__ void __launch_bounds__(block_threads, 2) gemm_int8(GemmArgs args) {
  using namespace gemm;
  __shared__ Shared shared;
  const uint32_t expert = blockIdx.z, first_use = blockIdx.y * gemm_uses, length = args.uses.length;
  const UseList list(args.counts, args.lists, args.tokens, expert);
  const uint32_t count = list.size;
  if (first_use >= count) return;
  if (const uint32_t index = first_use + threadIdx.x; threadIdx.x < gemm_uses) {
    shared.uses[threadIdx.x] = index < count ? static_cast<int>(list[index]) : -1;
  }
  const MatrixView matrix = args.uses.matrices[expert];
  const uint32_t merged = merged_rows(matrix, args.coefficients);
  const uint32_t my_uses = threadIdx.x / 16 * 4;
  float sums[4][8] = {};
  for (uint32_t plane = 0; plane < 2; ++plane) {
    const uint32_t rows = plane == codes::coarse ? matrix.rows[0] : matrix.rows[1] > merged ? matrix.rows[1] : 0;
    for (uint32_t row = plane == codes::coarse ? 0 : merged / step_rows * step_rows; row < rows; row += step_rows) {
      __syncthreads();
      unpack_step(matrix, static_cast<codes::Plane>(plane), merged, row, length, shared);
      load_coefficients(args.coefficients, plane, row, shared);
      __syncthreads();
      if (first_use + my_uses < count) multiply_step(shared, sums);
    }
  }
#pragma unroll
  for (uint32_t u = 0; u < 4; ++u) {
#pragma unroll
    for (uint32_t n = 0; n < 8; ++n) shared.sums[my_uses + u][threadIdx.x % 16 * 4 + n % 4 + n / 4 * 64] = sums[u][n];
  }
  const uint32_t values = min(gemm_uses, count - first_use) * codes::tile;
  hadamard_chunks(&shared.sums[0][0], values, args.chunk);
  for (uint32_t i = threadIdx.x; i < values; i += block_threads) {
    const uint32_t entry = i / codes::tile, output = blockIdx.x * codes::tile + i % codes::tile;
    if (output < length) args.sums.at(0, shared.uses[entry], length)[output] = shared.sums[entry][i % codes::tile];
  }
}

}  // namespace hotrow::gpu
