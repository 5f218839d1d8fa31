// A batch's product: each tile of weights is unpacked once into shared memory, for many tokens. They are multiplied
// on tensor cores, or else with dp4a.
#include "gpu/kernels/levels.h"
#include "gpu/kernels/mma.h"
#include "gpu/kernels/products.h"
#include "gpu/kernels/selection.h"

namespace hotrow::gpu {
namespace gemm {

constexpr uint32_t step_rows = gemm_step_groups * coefficient_rows;
constexpr uint32_t step_quads = step_rows / 4, group_quads = coefficient_rows / 4;
constexpr uint32_t unpacking_threads = 4 * step_quads;  // the others load coefficients meanwhile

// Padded, so that the loads of a warp's fragments fall in different banks.
struct Step {
  __align__(16) int weights[step_quads][codes::tile + 8];  // four rows' weights in each, in half levels
  __align__(16) int coefficients[gemm_uses][step_quads + 4];
  float scales[gemm_step_groups][gemm_uses];
};

struct Shared {
  int uses[gemm_uses];  // negative past the end
  union {
    Step step;
    __align__(16) float sums[gemm_uses][codes::tile];
  };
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

// In half levels, of which two fine levels make one. Ties go by the coarse level: a bias would all land on one output.
__device__ __forceinline__ int merged_weights(uint32_t coarse, uint32_t fine) {
  static_assert(codes::fine_scale == 0.25F);
  constexpr uint32_t ones = 0x01010101;
  return static_cast<int>(
      signed_levels(2 * coarse + ((fine + (coarse & ones)) >> 1 & 127 * ones), 5 * codes::level_offset / 2));
}

// A thread takes a ring of four rows.
__device__ __forceinline__ void unpack_step(const MatrixView& matrix, codes::Plane plane, uint32_t merged,
                                            uint32_t first_row, uint32_t length, Step& step) {
  const uint32_t ring = threadIdx.x % 4, quad = threadIdx.x / 4, row = first_row + 4 * quad;
  const uint32_t outputs = min(uint32_t{codes::tile}, length - blockIdx.x * uint32_t{codes::tile});
  if (ring * codes::ring >= outputs) return;
  const auto store = [&](uint32_t i, auto weight) {
    *reinterpret_cast<int4*>(&step.weights[quad][outputs_of_ring(ring, i, outputs)]) =
        make_int4(weight(0), weight(1), weight(2), weight(3));
  };
  uint32_t levels[4][8];
  load_levels(matrix, plane, row, plane == codes::coarse ? matrix.rows[0] : matrix.rows[1], length,
              4 * blockIdx.x + ring, levels);
  const auto level = [&](uint32_t i, uint32_t e) { return levels[i / 2][i % 2 * 4 + e]; };
  if (plane == codes::fine || row >= merged) {
#pragma unroll
    for (uint32_t i = 0; i < codes::chain; ++i)
      store(i, [&](uint32_t e) { return merged_weights(level(i, e), codes::level_offset * 0x01010101); });
    return;
  }
  // The coarse levels wait in shared memory, which leaves their registers to the fine ones.
#pragma unroll
  for (uint32_t i = 0; i < codes::chain; ++i) store(i, [&](uint32_t e) { return static_cast<int>(level(i, e)); });
  load_levels(matrix, codes::fine, row, merged, length, 4 * blockIdx.x + ring, levels);
#pragma unroll
  for (uint32_t i = 0; i < codes::chain; ++i) {
    int coarse[4];
    load_four<int, int4>(&step.weights[quad][outputs_of_ring(ring, i, outputs)], coarse);
    store(i, [&](uint32_t e) { return merged_weights(coarse[e], level(i, e)); });
  }
}

// It also asks for the next step's coarse rows, a line for each thread.
__device__ __forceinline__ void load_coefficients(const GemmArgs& args, const MatrixView& matrix, uint32_t plane,
                                                  uint32_t first_row, Shared& shared) {
  const uint32_t thread = threadIdx.x - unpacking_threads;
  static_assert(block_threads - unpacking_threads == step_rows);
  if (const uint32_t row = first_row + step_rows + thread; plane == codes::coarse && row < matrix.rows[0])
    prefetch_line(coarse_row_at(matrix, args.uses.length, row, blockIdx.x * codes::tile));
  const Coefficients& all = args.coefficients;
#pragma unroll
  for (uint32_t index = thread; index < gemm_uses * gemm_step_groups; index += step_rows) {
    const uint32_t entry = index / gemm_step_groups, in_step = index % gemm_step_groups;
    const size_t use = max(shared.uses[entry], shared.uses[0]);  // a spare entry repeats the first use
    const CoefficientGroup group = all.groups[(2 * use + plane) * all.count + first_row / coefficient_rows + in_step];
    auto* to = reinterpret_cast<int4*>(&shared.step.coefficients[entry][group_quads * in_step]);
    to[0] = make_int4(group.words[0], group.words[1], group.words[2], group.words[3]);
    to[1] = make_int4(group.words[4], group.words[5], group.words[6], group.words[7]);
    shared.step.scales[in_step][entry] = group.scale / 2;
  }
}

// A thread's 32 sums. With dp4a, it has 4 uses by a run of 4 outputs in each half of the tile.
struct Dp4aSums {
  float values[4][8] = {};

  static __device__ __forceinline__ uint32_t first_use() { return threadIdx.x / 16 * 4; }
  static __device__ __forceinline__ uint32_t first_output() { return threadIdx.x % 16 * 4; }

  __device__ __forceinline__ void add_group(const Step& step, uint32_t group) {
    int totals[4][8];
#pragma unroll
    for (uint32_t q = 0; q < group_quads; ++q) {
      const int* row = &step.weights[group_quads * group + q][first_output()];
      const int4 low = *reinterpret_cast<const int4*>(row),
                 high = *reinterpret_cast<const int4*>(row + codes::tile / 2);
      const int weights[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (uint32_t u = 0; u < 4; ++u) {
        const int coefficients = step.coefficients[first_use() + u][group_quads * group + q];
#pragma unroll
        for (int n = 0; n < 8; ++n)
          totals[u][n] = __dp4a(weights[n], coefficients, q == 0 ? float_sum_start : totals[u][n]);
      }
    }
#pragma unroll
    for (uint32_t u = 0; u < 4; ++u) {
#pragma unroll
      for (int n = 0; n < 8; ++n) values[u][n] += float_of_sum(totals[u][n]) * step.scales[group][first_use() + u];
    }
  }

  __device__ __forceinline__ void store(Shared& shared) const {
#pragma unroll
    for (uint32_t i = 0; i < 32; ++i)
      shared.sums[first_use() + i / 8][first_output() + i % 4 + i / 4 % 2 * codes::tile / 2] = values[i / 8][i % 8];
  }
};

// On tensor cores, a warp has 16 uses by half of the tile.
struct MmaSums {
  float values[8][4] = {};

  static __device__ __forceinline__ uint32_t first_use() { return threadIdx.x / (2 * warp_lanes) * 16; }
  static __device__ __forceinline__ uint32_t first_output() { return threadIdx.x / warp_lanes % 2 * codes::tile / 2; }

  __device__ __forceinline__ void add_group(const Step& step, uint32_t group) {
    const uint32_t use = first_use() + quad_index(), quad = group_quads * group + quad_lane();
    uint32_t coefficients[4];
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) coefficients[i] = step.coefficients[use + i % 2 * 8][quad + i / 2 * 4];
    const float scales[2] = {step.scales[group][use], step.scales[group][use + 8]};
#pragma unroll
    for (uint32_t n = 0; n < 8; ++n) {
      const uint32_t output = first_output() + 8 * n + quad_index();
      int totals[4] = {float_sum_start, float_sum_start, float_sum_start, float_sum_start};
      mma_int8(coefficients, make_uint2(step.weights[quad][output], step.weights[quad + 4][output]), totals);
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i) values[n][i] += float_of_sum(totals[i]) * scales[i / 2];
    }
  }

  __device__ __forceinline__ void store(Shared& shared) const {
#pragma unroll
    for (uint32_t i = 0; i < 16; ++i) {
      float* pair = &shared.sums[first_use() + quad_index() + i % 2 * 8][first_output() + i / 2 * 8 + 2 * quad_lane()];
      *reinterpret_cast<float2*>(pair) = make_float2(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
    }
  }
};

// Leaves the sums of the block's `uses` in shared memory.
template <class Sums>
__device__ __forceinline__ void sum_rows(const GemmArgs& args, const MatrixView& matrix, uint32_t uses,
                                         Shared& shared) {
  const uint32_t merged = merged_rows(matrix, args.coefficients);
  Sums sums;
  for (uint32_t plane = 0; plane < 2; ++plane) {
    const uint32_t rows = plane == codes::coarse ? matrix.rows[0] : matrix.rows[1] > merged ? matrix.rows[1] : 0;
    for (uint32_t row = plane == codes::coarse ? 0 : merged / step_rows * step_rows; row < rows; row += step_rows) {
      __syncthreads();
      if (threadIdx.x < unpacking_threads) {
        unpack_step(matrix, static_cast<codes::Plane>(plane), merged, row, args.uses.length, shared.step);
      } else {
        load_coefficients(args, matrix, plane, row, shared);
      }
      __syncthreads();
      if (Sums::first_use() >= uses) continue;
#pragma unroll 2
      for (uint32_t group = 0; group < gemm_step_groups; ++group) sums.add_group(shared.step, group);
    }
  }
  __syncthreads();
  sums.store(shared);
}

}  // namespace gemm

// A warp for each group of rows.
extern "C" __global__ void __launch_bounds__(block_threads) quantize_coefficients(QuantizeArgs args) {
  const uint32_t use = blockIdx.y, input_row = use / args.input.uses_per_row, lane = threadIdx.x % warp_lanes;
  const uint32_t row = blockIdx.x * block_threads + threadIdx.x, group = row / coefficient_rows;
  launch_dependents();
  if (args.uses.choices != nullptr) wait_for_previous_kernel();
  const MatrixView matrix = matrix_of(args.uses, use);
  if (args.uses.is_absent_expert(matrix)) return;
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
  if (args.uses.is_absent_expert(matrix)) return;
  if (has_mma()) {
    sum_rows<MmaSums>(args, matrix, count - first_use, shared);
  } else {
    sum_rows<Dp4aSums>(args, matrix, count - first_use, shared);
  }
  const uint32_t values = min(gemm_uses, count - first_use) * codes::tile;
  hadamard_chunks(&shared.sums[0][0], values, args.chunk);
  for (uint32_t i = threadIdx.x; i < values; i += block_threads) {
    const uint32_t entry = i / codes::tile, output = blockIdx.x * codes::tile + i % codes::tile;
    if (output < length) args.sums.at(0, shared.uses[entry], length)[output] = shared.sums[entry][i % codes::tile];
  }
}

}  // namespace hotrow::gpu
