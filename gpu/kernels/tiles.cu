// Makes a GEMM's operands, and multiplies them where there is no cuBLASLt.
#include "gpu/kernels/blocks.h"
#include "gpu/kernels/levels.h"
#include "gpu/kernels/runs.h"

namespace hotrow::gpu {
namespace tiles {

constexpr uint32_t block_runs = tile_inputs / run_inputs, run_quads = run_inputs / 4;
// Four rows' signed levels in each word, by quad of a run and then by run. The padding spreads the runs over the banks.
using Levels = int[run_quads * block_runs][codes::tile + 8];

// By half of the block. A thread takes a ring of four rows.
__device__ __forceinline__ void load_plane(const UnpackPackedArgs& args, codes::Plane plane, Levels& levels) {
  const PlaneTile tile = plane == codes::coarse ? args.planes[codes::coarse] : args.planes[codes::fine];
  const uint32_t ring = threadIdx.x % 4, entry = threadIdx.x % (block_threads / 2) / 4;
  const uint32_t outputs = min(uint32_t{codes::tile}, args.outputs - blockIdx.x * uint32_t{codes::tile});
  if (ring * codes::ring >= outputs) return;
  const uint32_t run = blockIdx.y * block_runs + entry % block_runs, column = (4 * blockIdx.x + ring) * 4;
  const uint32_t resident_bits = args.runs.bits_before(plane, tile.resident_rows);
  RingPlace places[4] = {};
#pragma unroll
  for (uint32_t i = 0; i < 4; ++i) {
    const uint32_t row = (entry / block_runs * 4 + i) * (args.out.k / run_inputs) + run;
    if (row >= tile.rows) continue;
    const codes::Code code = args.runs.code_at(plane, row);
    const uint32_t bits = codes::bits_of(code), before = args.runs.bits_before(plane, row);
    const uint8_t* start = row < tile.resident_rows
                               ? tile.resident + (before * (args.length / 8) + args.first_output / 8 * bits)
                               : tile.streamed + (before - resident_bits) * (args.outputs / 8);
    places[i] = {start + column * bits, code};
  }
  uint32_t quads[4][8];
  interleave_rings(places, quads);
#pragma unroll
  for (uint32_t i = 0; i < codes::chain; ++i) {
    const auto level = [&](uint32_t e) { return static_cast<int>(signed_levels(quads[i / 2][i % 2 * 4 + e])); };
    *reinterpret_cast<int4*>(&levels[entry][outputs_of_ring(ring, i, outputs)]) =
        make_int4(level(0), level(1), level(2), level(3));
  }
}

__device__ __forceinline__ void read_run(const StoredPart& part, uint32_t row, uint32_t run, uint32_t width,
                                         float (&values)[run_inputs]) {
  const uint8_t* from = part.rows + size_t{row} * part.row_bytes;
  const uint32_t first = run * run_inputs;
  if (row >= part.outputs || first >= width) {
#pragma unroll
    for (float& value : values) value = 0;
  } else if (!is_float(part.type)) {
    const blocks::Group group = blocks::read_any_group(part.type, from, run);
#pragma unroll
    for (uint32_t i = 0; i < run_inputs; ++i) values[i] = group.weight(i);
  } else if (width % run_inputs == 0) {
#pragma unroll
    for (uint32_t i = 0; i < run_inputs; i += 8) {
      float eight[8];
      blocks::read_floats(part.type, from, first + i, eight);
#pragma unroll
      for (uint32_t j = 0; j < 8; ++j) values[i + j] = eight[j];
    }
  } else {
#pragma unroll
    for (uint32_t i = 0; i < run_inputs; ++i)
      values[i] = first + i < width ? blocks::read_float(part.type, from, first + i) : 0;
  }
#pragma unroll
  for (float& value : values) value *= part.scale;
}

}  // namespace tiles

extern "C" __global__ void __launch_bounds__(token_threads) quantize_tokens(TokenArgs args) {
  runs::quantize_token(args, blockIdx.x);
}

// A weight is first 16 * coarse + 4 * fine: exact, since a fine level counts 1/4.
extern "C" __global__ void __launch_bounds__(block_threads, 2) unpack_packed(UnpackPackedArgs args) {
  using namespace tiles;
  static_assert(codes::fine_scale == 0.25F);
  __shared__ __align__(16) Levels coarse, fine;
  const codes::Plane plane = threadIdx.x < block_threads / 2 ? codes::coarse : codes::fine;
  load_plane(args, plane, plane == codes::coarse ? coarse : fine);
  __syncthreads();
  const uint32_t run = blockIdx.y * block_runs + threadIdx.x % block_runs;
  for (uint32_t n = threadIdx.x / block_runs; n < codes::tile; n += block_threads / block_runs) {
    const uint32_t output = blockIdx.x * codes::tile + n;
    if (output >= args.outputs) return;
    const auto weight = [&](uint32_t i, int start) {
      const uint32_t entry = i / 4 * block_runs + threadIdx.x % block_runs;
      return __dp4a(coarse[entry][n], 16 << i % 4 * 8, __dp4a(fine[entry][n], 4 << i % 4 * 8, start));
    };
    if (args.out.number != Number::int8) {
      float values[run_inputs];
#pragma unroll
      for (uint32_t i = 0; i < run_inputs; ++i) values[i] = float_of_sum(weight(i, float_sum_start));
      runs::store(args.out, output, run, values, 0.0625F / packed_gain(args.out.number));
      continue;
    }
    // Rows are Gaussian and of one size, so a fixed 1/32 leaves 127 at 4.5 deviations.
    int sums[run_inputs];
#pragma unroll
    for (uint32_t i = 0; i < run_inputs; ++i) sums[i] = weight(i, 0);
    runs::spread(sums);
    const auto byte = [&](int i) { return static_cast<uint32_t>(max(-127, min(127, (sums[i] + 16) >> 5))); };
    uint32_t words[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      words[i] = runs::four_bytes(byte(4 * i), byte(4 * i + 1), byte(4 * i + 2), byte(4 * i + 3));
    runs::store_words(args.out, output, run, words);
  }
}

extern "C" __global__ void __launch_bounds__(block_threads) unpack_stored(UnpackStoredArgs args) {
  const uint32_t n = (blockIdx.x * block_threads + threadIdx.x) / warp_lanes, output = args.first_output + n;
  StoredPart part = args.view.parts[0];
#pragma unroll
  for (uint32_t i = 1; i < max_parts; ++i) {
    if (args.view.parts[i].outputs > 0 && output >= args.view.parts[i].first_output) part = args.view.parts[i];
  }
  const uint32_t row = output - part.first_output, lane = threadIdx.x % warp_lanes;
  if (lane == 0) args.bias[n] = row < part.outputs && part.bias != nullptr ? __ldg(part.bias + row) : 0;
  runs::write_row(
      args.out, n, 1, lane, warp_lanes,
      [&](uint32_t run, float(&values)[run_inputs]) { tiles::read_run(part, row, run, args.width, values); },
      [](float largest) { return warp_max(largest); });
}

// A thread has four tokens by four outputs.
extern "C" __global__ void __launch_bounds__(block_threads) gemm_tiles_int8(TileGemmArgs args) {
  constexpr uint32_t step = 64;
  __shared__ __align__(16) int operands[2][step / 4][stored_tile + 4];
  const uint32_t column = threadIdx.x / 4, first_word = threadIdx.x % 4 * 4;
  const uint8_t* rows[2] = {args.weights + size_t{blockIdx.x * stored_tile + column} * args.k,
                            args.tokens + size_t{min(blockIdx.y * stored_tile + column, args.n - 1)} * args.k};
  const uint32_t output = threadIdx.x % 16 * 4, token = threadIdx.x / 16 * 4;
  int sums[4][4] = {};
  for (uint32_t first = 0; first < args.k; first += step) {
    __syncthreads();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int4 loaded = __ldcg(reinterpret_cast<const int4*>(rows[side] + first + 4 * first_word));
      const int words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) operands[side][first_word + i][column] = words[i];
    }
    __syncthreads();
#pragma unroll
    for (uint32_t q = 0; q < step / 4; ++q) {
      int w[4], x[4];
      load_four<int, int4>(&operands[0][q][output], w);
      load_four<int, int4>(&operands[1][q][token], x);
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] = __dp4a(w[i % 4], x[i / 4], sums[i / 4][i % 4]);
    }
  }
#pragma unroll
  for (uint32_t t = 0; t < 4; ++t) {
    const size_t row = blockIdx.y * stored_tile + token + t;
    if (row >= args.n) return;
    *reinterpret_cast<int4*>(args.sums + row * args.stride + blockIdx.x * stored_tile + output) =
        make_int4(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
  }
}

}  // namespace hotrow::gpu
