// The product of several uses of one matrix, on tensor cores. A row that any of them selects is read once, and decoded
// in registers straight into the left operand: a warp's step is 32 rows by a strip of outputs.
#include "gpu/kernels/levels.h"
#include "gpu/kernels/mma.h"
#include "gpu/kernels/products.h"

namespace hotrow::gpu {
namespace shared_sum {

constexpr uint32_t lane_rows = coefficient_rows / quad_lanes, warps = shared_threads / warp_lanes;
static_assert(shared_strip == warp_quads * codes::ring && codes::run_step % coefficient_rows == 0);

// One step's coefficients. Quad g has those of use g in each tile.
template <uint32_t Tiles>
struct Step {
  uint2 words[Tiles];  // for this lane's rows
  float scales[Tiles];
  int totals[Tiles];
};

// The steps go through the coarse plane, and then the fine one.
__device__ __forceinline__ uint32_t steps_in(uint32_t rows) { return (rows + coefficient_rows - 1) / coefficient_rows; }

__device__ __forceinline__ void list_runs(const MatrixView& matrix, uint32_t length, RunTable& runs) {
  for_each_code([&](auto tag) {
    using Tag = decltype(tag);
    runs.origins[Tag::code] = origin_of(matrix, Tag::code, length);
    runs.ends[Tag::code] = (Tag::plane == codes::fine ? steps_in(matrix.rows[codes::coarse]) : 0) +
                           steps_in(min(matrix.rows[Tag::plane], matrix.runs.ends[Tag::code]));
  });
}

template <uint32_t Tiles>
__device__ __forceinline__ Step<Tiles> load_step(const Coefficients& all, const int (&uses)[Tiles], uint32_t step,
                                                 uint32_t coarse_steps, uint32_t steps) {
  Step<Tiles> loaded = {};
  const uint32_t index = step < coarse_steps ? step : all.count + step - coarse_steps;
#pragma unroll
  for (uint32_t tile = 0; tile < Tiles; ++tile) {
    if (uses[tile] < 0 || step >= steps) continue;
    const CoefficientGroup& group = all.groups[2 * static_cast<size_t>(uses[tile]) * all.count + index];
    loaded.words[tile] = reinterpret_cast<const uint2*>(group.words)[quad_lane()];
    loaded.scales[tile] = group.scale;
    loaded.totals[tile] = group.total;
  }
  return loaded;
}

// A byte for each of this lane's rows, which is not zero if any use reads it.
template <uint32_t Tiles>
__device__ __forceinline__ uint2 wanted_rows(const Step<Tiles>& step) {
  uint2 wanted = step.words[0];
  if constexpr (Tiles > 1) wanted = make_uint2(wanted.x | step.words[1].x, wanted.y | step.words[1].y);
#pragma unroll
  for (uint32_t distance = quad_lanes; distance < warp_lanes; distance *= 2) {
    wanted.x |= __shfl_xor_sync(all_lanes, wanted.x, distance);
    wanted.y |= __shfl_xor_sync(all_lanes, wanted.y, distance);
  }
  return wanted;
}

// sums[tile][c][4i + e] is for the tile's use 2 * quad_lane() + c, and weight i of chain e of the quad's ring.
template <codes::Code Code, uint32_t Tiles>
__device__ __forceinline__ void add_step(const Ring (&rings)[lane_rows], const Step<Tiles>& step,
                                         float (&sums)[Tiles][2][32]) {
  float scales[Tiles][2];
  int starts[Tiles][2];
#pragma unroll
  for (uint32_t i = 0; i < 2 * Tiles; ++i) {
    const uint32_t owner = (2 * quad_lane() + i % 2) * quad_lanes;
    scales[i / 2][i % 2] = __shfl_sync(all_lanes, step.scales[i / 2], owner);
    starts[i / 2][i % 2] = float_sum_start - codes::level_offset * __shfl_sync(all_lanes, step.totals[i / 2], owner);
  }
#pragma unroll
  for (int q = 0; q < 4; ++q) {
    // Never taken. It keeps the compiler from decoding later quarters ahead, for which there are too few registers.
    if (q > 0 && blockDim.y > 4U - q) return;
    uint32_t first[8], second[8];
    interleave_levels<Code>(rings, q, first);
    interleave_levels<Code>(rings + 4, q, second);
#pragma unroll
    for (uint32_t tile = 0; tile < Tiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        int totals[4] = {starts[tile][0], starts[tile][1], starts[tile][0], starts[tile][1]};
        mma_int8({first[i], first[i + 1], second[i], second[i + 1]}, step.words[tile], totals);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          sums[tile][j % 2][8 * q + i + j / 2] += float_of_sum(totals[j]) * scales[tile][j % 2];
      }
    }
  }
}

// The warps take turns, so that runs repeat exactly.
template <uint32_t Tiles>
__device__ __forceinline__ void add_warps(const float (&sums)[Tiles][2][32], uint32_t outputs, uint32_t uses,
                                          float* totals) {
#pragma unroll 1
  for (uint32_t turn = 0; turn < warps; ++turn) {
    __syncthreads();
    if (threadIdx.x / warp_lanes != turn || quad_index() * 32 >= outputs) continue;
#pragma unroll
    for (uint32_t i = 0; i < 2 * Tiles; ++i) {
      const uint32_t use = i / 2 * warp_quads + 2 * quad_lane() + i % 2;
      if (use >= uses) continue;
      const float* mine = sums[i / 2][i % 2];
#pragma unroll
      for (uint32_t j = 0; j < 8; ++j) {
        add_four(totals + use * shared_strip + outputs_of_ring(quad_index(), j, outputs), turn > 0,
                 make_float4(mine[4 * j], mine[4 * j + 1], mine[4 * j + 2], mine[4 * j + 3]));
      }
    }
  }
  __syncthreads();
}

// A warp rotates one use's chunks, with every 32nd output in each lane, and writes them.
__device__ __forceinline__ void write_rotated(const float* totals, uint32_t chunk, uint32_t outputs, float* out) {
  constexpr uint32_t count = shared_strip / warp_lanes;
  const uint32_t lane = threadIdx.x % warp_lanes;
  float values[count];
#pragma unroll
  for (uint32_t i = 0; i < count; ++i) values[i] = warp_hadamard(totals[i * warp_lanes + lane]);
#pragma unroll
  for (uint32_t stride = 1; stride < count; stride *= 2) {
#pragma unroll
    for (uint32_t i = 0; i < count; ++i) {
      if ((i & stride) != 0 || stride * warp_lanes >= chunk) continue;
      const float low = values[i], high = values[i + stride];
      values[i] = low + high;
      values[i + stride] = low - high;
    }
  }
#pragma unroll
  for (uint32_t i = 0; i < count; ++i) {
    if (i * warp_lanes < outputs) out[i * warp_lanes + lane] = values[i];
  }
}

template <uint32_t Tiles>
__device__ __forceinline__ void multiply(const GemmArgs& args) {
  __shared__ __align__(16) float totals[Tiles * warp_quads * shared_strip];
  const uint32_t expert = blockIdx.z, length = args.uses.length, first_output = blockIdx.x * shared_strip;
  const uint32_t outputs = min(shared_strip, length - first_output);
  const uint32_t parts = args.sums.parts, part = blockIdx.y % parts, warp = threadIdx.x / warp_lanes;
  const uint32_t first_step = warp * parts + part, stride = warps * parts;
  const MatrixView matrix = args.uses.matrices[expert];
  for (uint32_t row = first_step * coefficient_rows + threadIdx.x % warp_lanes;
       row < min(args.prefetch_rows, matrix.rows[0]); row += stride * coefficient_rows) {
    prefetch_coarse_row(matrix, length, row, first_output, outputs);
  }
  const uint32_t coarse_steps = steps_in(matrix.rows[0]), steps = coarse_steps + steps_in(matrix.rows[1]);
  __shared__ RunTable runs;
  if (threadIdx.x == 0) list_runs(matrix, length, runs);
  __syncthreads();
  wait_then_launch_dependents();
  if (args.uses.is_absent_expert(matrix)) return;

  const UseList list(args.counts, args.lists, args.tokens, expert);
  constexpr uint32_t block_uses = Tiles * warp_quads;
  for (uint32_t first = blockIdx.y / parts * block_uses; first < list.size; first += gridDim.y / parts * block_uses) {
    int uses[Tiles];
#pragma unroll
    for (uint32_t tile = 0; tile < Tiles; ++tile) {
      const uint32_t entry = first + tile * warp_quads + quad_index();
      uses[tile] = entry < list.size ? static_cast<int>(list[entry]) : -1;
    }
    float sums[Tiles][2][32] = {};
    Step<Tiles> next = load_step(args.coefficients, uses, first_step, coarse_steps, steps);
    uint32_t index = first_step;
    for_each_code([&](auto tag) {
      using Tag = decltype(tag);
      const RingColumn<Tag::code> column(runs.origins[Tag::code], length, first_output / codes::ring + quad_index());
      const uint32_t start = Tag::plane == codes::fine ? coarse_steps : 0;
      for (; index < runs.ends[Tag::code]; index += stride) {
        const Step<Tiles> step = next;
        const uint32_t first_row = (index - start) * coefficient_rows + quad_lane() * lane_rows;
        const uint2 wanted = wanted_rows(step);
        Ring rings[lane_rows] = {};
#pragma unroll
        for (uint32_t r = 0; r < lane_rows; ++r) {
          if (((r < 4 ? wanted.x : wanted.y) >> r % 4 * 8 & 255) == 0 || quad_index() * 32 >= outputs) continue;
          rings[r] = column.load(first_row + r);
        }
        next = load_step(args.coefficients, uses, index + stride, coarse_steps, steps);
        add_step<Tag::code>(rings, step, sums);
      }
    });
    const uint32_t count = min(block_uses, list.size - first);
    add_warps(sums, outputs, count, totals);
    for (uint32_t entry = warp; entry < count; entry += warps) {
      write_rotated(totals + entry * shared_strip, args.chunk, outputs,
                    args.sums.at(part, list[first + entry], length) + first_output);
    }
  }
}

}  // namespace shared_sum

extern "C" __global__ void __launch_bounds__(shared_threads, 3) sum_for_8_uses(GemmArgs args) {
  shared_sum::multiply<1>(args);
}
extern "C" __global__ void __launch_bounds__(shared_threads, 2) sum_for_16_uses(GemmArgs args) {
  shared_sum::multiply<2>(args);
}

}  // namespace hotrow::gpu
