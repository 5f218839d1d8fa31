#pragma once

#include "gpu/kernels/common.h"
#include "gpu/kernels/tiles.h"

// Turns runs of 32 values into a GEMM operand's numbers.
namespace hotrow::gpu::runs {

template <class T>
__device__ __forceinline__ void spread(T (&values)[run_inputs]) {
#pragma unroll
  for (uint32_t i = 0; i < run_inputs; ++i) values[i] = (run_signs >> i & 1) != 0 ? -values[i] : values[i];
#pragma unroll
  for (uint32_t stride = 1; stride < run_inputs; stride *= 2) {
#pragma unroll
    for (uint32_t i = 0; i < run_inputs; ++i) {
      if ((i & stride) != 0) continue;
      const T low = values[i], high = values[i + stride];
      values[i] = low + high;
      values[i + stride] = low - high;
    }
  }
}

__device__ __forceinline__ float largest_of(const float (&values)[run_inputs], float largest) {
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, magnitude(value));
  return largest;
}

// What a scaled row's largest value becomes.
__device__ __forceinline__ float top_of(Number number) {
  return number == Number::int8 ? 127 : number == Number::fp8 ? largest_fp8 : 16384;
}

__device__ __forceinline__ uint32_t four_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  return prmt(prmt(a, b, 0x40), prmt(c, d, 0x40), 0x5410);
}

template <int Words>
__device__ __forceinline__ void store_words(const Operand& out, size_t row, uint32_t run,
                                            const uint32_t (&words)[Words]) {
  auto* to = reinterpret_cast<uint4*>(out.values + (row * out.k + run * run_inputs) * size_of(out.number));
#pragma unroll
  for (int i = 0; i < Words / 4; ++i)
    to[i] = make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
}

__device__ __forceinline__ void store(const Operand& out, size_t row, uint32_t run, const float (&values)[run_inputs],
                                      float factor) {
  const auto at = [&](int i) { return values[i] * factor; };
  if (out.number >= Number::fp16) {
    uint32_t words[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      words[i] = out.number == Number::fp16 ? to_half_pair(at(2 * i), at(2 * i + 1))
                                            : to_bfloat_pair(at(2 * i), at(2 * i + 1));
    }
    return store_words(out, row, run, words);
  }
  uint32_t words[8];
  const auto rounded = [&](int i) { return __float_as_uint(at(i) + 12582912.F); };  // the low byte is the int8
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    words[i] = out.number == Number::int8
                   ? four_bytes(rounded(4 * i), rounded(4 * i + 1), rounded(4 * i + 2), rounded(4 * i + 3))
                   : to_fp8_pair(at(4 * i), at(4 * i + 1)) | to_fp8_pair(at(4 * i + 2), at(4 * i + 3)) << 16;
  }
  store_words(out, row, run, words);
}

// Writes one row, with `team` threads of which this is `member`. `read(run, values)` gives a run, and `agree(largest)`
// the largest over the team. A thread's first run stays in registers between finding the scale and using it.
template <class Read, class Agree>
__device__ __forceinline__ void write_row(const Operand& out, size_t row, float gain, uint32_t member, uint32_t team,
                                          Read read, Agree agree) {
  const uint32_t count = out.k / run_inputs, mine = member < count ? (count - member - 1) / team + 1 : 0;
  const bool scaled = out.scales != nullptr;
  float values[run_inputs] = {}, largest = 1e-30F, factor = gain;
  for (uint32_t pass = scaled ? 0 : 1; pass < 2; ++pass) {
    for (uint32_t i = 0; i < mine; ++i) {
      const uint32_t run = member + (pass == 0 ? mine - 1 - i : i) * team;
      if (pass == 0 || i > 0 || !scaled) {
        read(run, values);
        if (out.number == Number::int8) spread(values);
      }
      if (pass == 0) largest = largest_of(values, largest);
      if (pass == 1) store(out, row, run, values, factor);
    }
    if (pass == 1) return;
    largest = agree(largest);
    factor = top_of(out.number) / largest;
    if (member == 0) out.scales[row] = largest / top_of(out.number) * gain;
  }
}

// The whole block calls it.
__device__ __forceinline__ void quantize_token(const TokenArgs& args, uint32_t token) {
  const InputRow input(args.input, (args.list != nullptr ? args.list[token] : token) / args.input.uses_per_row);
  const auto read = [&](uint32_t run, float(&values)[run_inputs]) {
#pragma unroll
    for (uint32_t i = 0; i < run_inputs; ++i) {
      const bool packed = args.row_input != nullptr;
      const uint32_t row = packed ? i * (args.out.k / run_inputs) + run : run * run_inputs + i,
                     safe = row < args.rows ? row : 0;
      float value = input[packed ? __ldg(args.row_input + safe) : safe];
      if (packed)
        value = (value - from_bfloat(__ldg(args.row_mean + safe))) * from_bfloat(__ldg(args.row_scale + safe));
      values[i] = row < args.rows ? value : 0;
    }
  };
  write_row(args.out, token, args.gain, threadIdx.x, blockDim.x, read,
            [](float largest) { return block_reduce(largest, [](float a, float b) { return fmaxf(a, b); }); });
}

}  // namespace hotrow::gpu::runs
