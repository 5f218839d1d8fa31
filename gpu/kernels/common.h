#pragma once

#include "gpu/kernels/device.h"
#include "gpu/kernels/operands.h"
#include "predictor/selection/selection.h"
#include "runtime/weights/codes.h"

// Device functions that several kernels use. What an earlier kernel wrote is never read through __ldg: with
// overlapped launches, the compiler may move such a load above wait_for_previous_kernel().
namespace hotrow::gpu {

__device__ __forceinline__ float from_bfloat(uint32_t bits) { return __uint_as_float(bits << 16); }

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
  for (int distance = warp_lanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(all_lanes, value, distance);
  return value;
}

template <class T, class Vector>
__device__ __forceinline__ void load_four(const T* from, T (&out)[4]) {
  const Vector four = *reinterpret_cast<const Vector*>(from);
  out[0] = four.x, out[1] = four.y, out[2] = four.z, out[3] = four.w;
}

// Every thread of the block calls it, and gets the result.
template <class Combine>
__device__ __forceinline__ float block_reduce(float value, Combine combine) {
  __shared__ float warp_values[warp_lanes];
  for (int distance = warp_lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
  }
  if (threadIdx.x % warp_lanes == 0) warp_values[threadIdx.x / warp_lanes] = value;
  __syncthreads();
  value = warp_values[0];
  for (uint32_t warp = 1; warp < blockDim.x / warp_lanes; ++warp) value = combine(value, warp_values[warp]);
  __syncthreads();
  return value;
}

__device__ __forceinline__ float block_sum(float value) {
  return block_reduce(value, [](float a, float b) { return a + b; });
}

// Whole warps call it.
__device__ __forceinline__ float sum_of_parts(const float* parts) {
  const float2 pair = reinterpret_cast<const float2*>(parts)[threadIdx.x % warp_lanes];
  return warp_sum(pair.x + pair.y);
}

// The block is one of `blocks` that write the token's residual. Together they fill every part.
__device__ __forceinline__ void write_energy(float* parts, size_t token, uint32_t block, uint32_t blocks, float energy,
                                             float total) {
  for (uint32_t part = block + threadIdx.x * blocks; part < energy_parts; part += blockDim.x * blocks) {
    parts[token * energy_size + part] = part == block ? energy : 0;
    parts[token * energy_size + energy_parts + part] = part == block ? total : 0;
  }
}

class Normalizer {
 public:
  // `total` is 0 for RMSNorm.
  __device__ __forceinline__ Normalizer(const Norm& norm, float energy, float total, uint32_t width)
      : norm_(norm), mean_(total / width), scale_(rsqrtf(fabsf(energy / width - mean_ * mean_) + norm.epsilon)) {}

  __device__ __forceinline__ float operator()(float x, uint32_t i) const {
    return (x - mean_) * scale_ * norm_.weight[i] + (norm_.bias != nullptr ? norm_.bias[i] : 0);
  }

 private:
  Norm norm_;
  float mean_;
  float scale_;
};

// One row of an Input. Whole warps construct it.
class InputRow {
 public:
  __device__ __forceinline__ InputRow(const Input& input, uint32_t row)
      : input_(input),
        values_(input.values + size_t{row} * input.stride),
        normalizer_(input.norm, input.kind == Input::normed ? sum_of_parts(input.energy + row * energy_size) : 1,
                    input.norm.bias != nullptr ? sum_of_parts(input.energy + row * energy_size + energy_parts) : 0,
                    input.width) {}

  __device__ __forceinline__ float operator[](uint32_t i) const {
    const float x = values_[i];
    if (input_.kind == Input::plain) return x;
    if (input_.kind == Input::normed) return normalizer_(x, i);
    return input_.rule(x, input_.rule.gated ? values_[input_.width + i] : 1);
  }

 private:
  const Input input_;
  const float* values_;
  Normalizer normalizer_;
};

__device__ __forceinline__ MatrixView matrix_of(const Uses& uses, uint32_t use) {
  return uses.matrices[uses.choices != nullptr ? uses.choices[use].expert : 0];
}

// Whole warps call it.
__device__ __forceinline__ bool is_sink_token(const Selection& selection, uint32_t token) {
  const float norm = sqrtf(sum_of_parts(selection.layer_energy + token * energy_size));
  return is_sink(selection.places[token].position, norm, selection.sink_norm);
}

// Whole warps call it.
__device__ __forceinline__ float threshold_factor_of(const Selection& selection, const Uses& uses, uint32_t use) {
  if (selection.every_row != 0) return 0;
  const float weight = uses.choices != nullptr ? uses.choices[use].weight : 1;
  return threshold_factor(is_sink_token(selection, use / uses.per_token), weight);
}

// Sixteen bytes below 128, looked up four at a time. A selector's top bit makes prmt give a byte's sign, which is
// zero, so each half of the table drops the codes of the other.
struct ByteTable {
  uint32_t words[4];

  __device__ __forceinline__ uint32_t look_up(uint32_t nibbles, uint32_t flipped_nibbles) const {
    return prmt(words[0], words[1], nibbles) + prmt(words[2], words[3], flipped_nibbles);
  }
  // The bytes for the word's low four nibbles, and for its high four.
  __device__ __forceinline__ uint2 look_up(uint32_t nibbles) const {
    const uint32_t flipped = nibbles ^ 0x88888888;
    return make_uint2(look_up(nibbles, flipped), look_up(nibbles >> 16, flipped >> 16));
  }
};

constexpr ByteTable byte_table(const int8_t (&levels)[16], int offset) {
  ByteTable table{};
  for (int code = 0; code < 16; ++code)
    table.words[code / 4] |= static_cast<uint32_t>((levels[code] + offset) & 255) << (code % 4 * 8);
  return table;
}
constexpr ByteTable coarse_table = byte_table(codes::bases[codes::coarse], codes::level_offset);
constexpr ByteTable fine_table = byte_table(codes::bases[codes::fine], codes::level_offset);

// Gives a code's base + codes::level_offset.
__device__ __forceinline__ ByteTable table_of(uint32_t plane) {
  constexpr ByteTable coarse = coarse_table, fine = fine_table;
  return plane == codes::coarse ? coarse : fine;
}

// A word of a row's codes, and the word whose high nibbles come before its low ones in their ring.
struct CodeWord {
  uint32_t codes;
  uint32_t before;
};

// Word q of a piece of 16 bytes. `earlier` is word q - 1, or for the first word the last.
__device__ __forceinline__ CodeWord code_word(uint32_t q, uint32_t codes, uint32_t earlier) {
  return {codes, q == 0 ? prmt(earlier, 0, 0x2103) : earlier};
}

__device__ __forceinline__ CodeWord load_code_word(const uint8_t* tile, uint32_t word) {
  const auto* words = reinterpret_cast<const uint32_t*>(tile);
  return code_word(word % 4, __ldg(words + word), __ldg(words + word / 4 * 4 + (word + 3) % 4));
}

// Word e of the result has byte e of each argument.
__device__ __forceinline__ void transpose_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d, uint32_t (&out)[4]) {
  const uint32_t ab[2] = {prmt(a, b, 0x5140), prmt(a, b, 0x7362)}, cd[2] = {prmt(c, d, 0x5140), prmt(c, d, 0x7362)};
#pragma unroll
  for (int e = 0; e < 4; ++e) out[e] = prmt(ab[e / 2], cd[e / 2], e % 2 == 0 ? 0x5410 : 0x7632);
}

// One word from each of four rows becomes eight words, each with the four rows' levels for one output.
// Word 4h + e is for nibble h of byte e.
__device__ __forceinline__ void interleave_levels(const CodeWord (&rows)[4], const ByteTable& table,
                                                  uint32_t (&levels)[8]) {
  constexpr uint32_t low = 0x0F0F0F0F;
  const uint32_t a = rows[0].codes, b = rows[1].codes, c = rows[2].codes, d = rows[3].codes;
  const uint32_t ab[2] = {(a & low) | (b << 4 & ~low), (a >> 4 & low) | (b & ~low)};
  const uint32_t cd[2] = {(c & low) | (d << 4 & ~low), (c >> 4 & low) | (d & ~low)};
  uint32_t bytes[4], bytes_before[4];
  transpose_bytes(a, b, c, d, bytes);
  transpose_bytes(rows[0].before, rows[1].before, rows[2].before, rows[3].before, bytes_before);
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const uint2 first = table.look_up(prmt(ab[h], cd[h], 0x5140)), second = table.look_up(prmt(ab[h], cd[h], 0x7362));
    const uint32_t bases[4] = {first.x, first.y, second.x, second.y};
#pragma unroll
    for (int e = 0; e < 4; ++e) levels[4 * h + e] = bases[e] + ((h == 0 ? bytes_before[e] >> 4 : bytes[e]) & low);
  }
}

// Takes `offset` off each byte, without borrowing from its neighbour. The bytes are below 128 + offset.
__device__ __forceinline__ uint32_t signed_levels(uint32_t levels, uint32_t offset = codes::level_offset) {
  return (levels + (128 - offset) * 0x01010101) ^ 0x80808080;
}

// The first of the four outputs that nibble `h` of a row's `word` holds: RowLayout::tiled, from the other side.
__device__ __forceinline__ uint32_t outputs_of_word(uint32_t word, uint32_t h, uint32_t length) {
  const uint32_t tile = word / 16 * codes::tile, run = tile + codes::tile <= length ? 16 : 8;
  return tile + run * (word % 4 * 2 + h) + word % 16 / 4 * 4;
}

// A dp4a sum that starts from this is, read as a float, 1.5 * 2^23 plus the sum: no slow conversion is needed.
constexpr int float_sum_start = 0x4B400000;
__device__ __forceinline__ float float_of_sum(int sum) { return __int_as_float(sum) - 12582912.F; }

struct Quantized {
  float scale;
  int total;
};

template <int Words>
__device__ __forceinline__ Quantized quantize(const float (&values)[4 * Words], int (&words)[Words]) {
  float largest = 0;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  const float inverse = 127 / fmaxf(largest, 1e-30F);
  int total = 0;
#pragma unroll
  for (int w = 0; w < Words; ++w) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int rounded = __float2int_rn(values[4 * w + i] * inverse);
      total += rounded;
      word |= static_cast<uint32_t>(rounded & 255) << 8 * i;
    }
    words[w] = static_cast<int>(word);
  }
  return {largest / 127, total};
}

// The Hadamard transform of each `chunk` of `count` values in shared memory. Starts and ends with a barrier.
__device__ __forceinline__ void hadamard_chunks(float* values, uint32_t count, uint32_t chunk) {
  __syncthreads();
  uint32_t stride = 1;
  for (; 4 * stride <= chunk; stride *= 4) {
    for (uint32_t i = threadIdx.x; i < count / 4; i += blockDim.x) {
      float* at = values + 4 * i - 3 * (i & (stride - 1));
      const float a = at[0], b = at[stride], c = at[2 * stride], d = at[3 * stride];
      at[0] = (a + b) + (c + d);
      at[stride] = (a - b) + (c - d);
      at[2 * stride] = (a + b) - (c + d);
      at[3 * stride] = (a - b) - (c - d);
    }
    __syncthreads();
  }
  if (stride == chunk) return;
  for (uint32_t i = threadIdx.x; i < count / 2; i += blockDim.x) {
    float* at = values + 2 * i - (i & (stride - 1));
    const float a = at[0], b = at[stride];
    at[0] = a + b;
    at[stride] = a - b;
  }
  __syncthreads();
}

}  // namespace hotrow::gpu
