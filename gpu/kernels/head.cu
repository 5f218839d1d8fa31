// The output head: a coarse pass over every token, then the fine rows of the likely ones.
#include "gpu/kernels/common.h"
#include "gpu/kernels/head.h"

namespace hotrow::gpu {
namespace head {

// Maps a float's bits to an int of the same order, and back.
__device__ __forceinline__ int ordered(int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }

// The warp's dot product of one row with the query.
__device__ __forceinline__ int dot_row(const uint4* row, uint32_t vectors, const ByteTable& table, const int4* query) {
  int sum = 0;
#pragma unroll 4
  for (uint32_t v = threadIdx.x % warp_lanes; v < vectors; v += warp_lanes) {
    const uint4 codes = __ldcs(row + v);
    const auto add = [&](CodeWord word, int low, int high) {
      constexpr ByteTable as_bytes{{0x03020100, 0x07060504, 0x0B0A0908, 0x0F0E0D0C}};
      const uint2 bases = table.look_up(word.codes);
      const uint2 earlier = as_bytes.look_up((word.codes << 4 & 0xF0F0F0F0) | (word.before >> 4 & 0x0F0F0F0F));
      sum =
          __dp4a(static_cast<int>(bases.y + earlier.y), high, __dp4a(static_cast<int>(bases.x + earlier.x), low, sum));
    };
    const int4 first = query[2 * v], second = query[2 * v + 1];
    add(code_word(0, codes.x, codes.w), first.x, first.y);
    add(code_word(1, codes.y, codes.x), first.z, first.w);
    add(code_word(2, codes.z, codes.y), second.x, second.y);
    add(code_word(3, codes.w, codes.z), second.z, second.w);
  }
  return warp_sum(sum);
}

}  // namespace head

extern "C" __global__ void __launch_bounds__(widest_block) prepare_head(HeadArgs args) {
  float* values = dynamic_shared<float>();
  launch_dependents();
  wait_for_previous_kernel();
  const InputRow input(args.input, blockIdx.x);
  float shift = 0;
  for (uint32_t i = threadIdx.x; i < args.length; i += blockDim.x) {
    const float centred = i < args.input.width ? input[i] - args.input_mean[i] : 0;
    shift += args.mean_row[i] * centred;
    values[i] = i < args.input.width ? centred / args.column_scale[i] : 0;
  }
  const uint32_t block = args.length / args.blocks, half = args.length / 2;
  hadamard_chunks(values, args.length, block);
  const auto rotated = [&](uint32_t i) {
    float sum = 0;
    for (uint32_t from = 0; from < args.blocks; ++from) {
      sum += args.mixer[i / block * args.blocks + from] * values[from * block + (i & (block - 1))];
    }
    return sum;
  };
  float largest = 1e-30F;
  for (uint32_t i = threadIdx.x; i < args.length; i += blockDim.x) largest = fmaxf(largest, fabsf(rotated(i)));
  const float scale = block_reduce(largest, [](float a, float b) { return fmaxf(a, b); }) / 127;
  float total = 0;  // exact: it stays under 2^24
  for (uint32_t i = threadIdx.x; i < args.length; i += blockDim.x) {
    const int rounded = __float2int_rn(rotated(i) / scale);
    args.query_values[blockIdx.x * args.length + (i < half ? 2 * i : 2 * (i - half) + 1)] =
        static_cast<int8_t>(rounded);
    total += rounded;
  }
  total = block_sum(total);
  shift = block_sum(shift);
  if (threadIdx.x == 0)
    args.queries[blockIdx.x] = {scale, -codes::level_offset * static_cast<int>(total), shift, INT32_MIN};
}

// Each thread owns a token, and its warp computes that token's dot product together.
extern "C" __global__ void __launch_bounds__(block_threads) head_pass_int8(HeadArgs args) {
  int4* values = dynamic_shared<int4>();
  launch_dependents();
  wait_for_previous_kernel();
  for (uint32_t i = threadIdx.x; i < args.length / 16; i += block_threads) {
    values[i] = reinterpret_cast<const int4*>(args.query_values + blockIdx.y * args.length)[i];
  }
  const HeadQuery query = args.queries[blockIdx.y];
  const uint32_t token = blockIdx.x * block_threads + threadIdx.x, lane = threadIdx.x % warp_lanes;
  const size_t at = size_t{blockIdx.y} * args.tokens + token;
  const bool fine = args.plane == codes::fine, exists = token < args.tokens;
  const float coarse_logit = fine && exists ? args.coarse_logits[at] : 0;
  const bool wanted =
      exists && (!fine || coarse_logit >= __int_as_float(head::ordered(query.peak)) - head_refinement_reach);
  __syncthreads();

  const uint32_t vectors = args.length / 32, wanted_lanes = __ballot_sync(all_lanes, wanted);
  const auto* rows =
      reinterpret_cast<const uint4*>(args.codes) + (size_t{args.plane} * args.tokens + token - lane) * vectors;
  int dot = 0;
  for (uint32_t left = wanted_lanes; left != 0; left &= left - 1) {
    const uint32_t owner = __ffs(left) - 1;
    const int sum = head::dot_row(rows + owner * vectors, vectors, table_of(args.plane), values);
    if (lane == owner) dot = sum;
  }
  if (lane == 0 && wanted_lanes != 0)
    atomicAdd(args.bytes_read, static_cast<unsigned long long>(__popc(wanted_lanes)) * vectors * 16);
  const float product =
      wanted ? static_cast<float>(dot + query.offset) * query.scale * from_bfloat(__ldg(args.row_scale + token)) : 0;
  if (fine) {
    if (exists) args.logits[at] = coarse_logit + product * codes::fine_scale * args.logit_scale;
    return;
  }
  float logit = -INFINITY;
  if (exists)
    logit = args.coarse_logits[at] = (product + query.shift + __ldg(args.row_offset + token)) * args.logit_scale;
  logit = block_reduce(logit, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) atomicMax(&args.queries[blockIdx.y].peak, head::ordered(__float_as_int(logit)));
}

}  // namespace hotrow::gpu
