#pragma once

#include "gpu/kernels/device.h"
#include "gpu/kernels/operands.h"
#include "predictor/selection/selection.h"
#include "runtime/weights/codes.h"

// Device functions that several kernels use. What an earlier kernel wrote is never read through __ldg: with
// overlapped launches, the compiler may move such a load above wait_for_previous_kernel().
namespace hotrow::gpu {

// In this order, the next kernel may read even before its own wait all that the kernels before this one wrote.
__device__ __forceinline__ void wait_then_launch_dependents() {
  wait_for_previous_kernel();
  launch_dependents();
}

__device__ __forceinline__ float from_bfloat(uint32_t bits) { return __uint_as_float(bits << 16); }

__device__ __forceinline__ float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
  for (int distance = warp_lanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(all_lanes, value, distance);
  return value;
}

__device__ __forceinline__ float warp_max(float value) {
  for (int distance = warp_lanes / 2; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(all_lanes, value, distance));
  return value;
}

template <class T, class Vector>
__device__ __forceinline__ void load_four(const T* from, T (&out)[4]) {
  const Vector four = *reinterpret_cast<const Vector*>(from);
  out[0] = four.x, out[1] = four.y, out[2] = four.z, out[3] = four.w;
}

// Writes four floats, or adds them to those there.
__device__ __forceinline__ void add_four(float* to, bool add, float4 values) {
  const float4 old = add ? *reinterpret_cast<const float4*>(to) : make_float4(0, 0, 0, 0);
  *reinterpret_cast<float4*>(to) = make_float4(old.x + values.x, old.y + values.y, old.z + values.z, old.w + values.w);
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

// A lane's share of one of a token's sums of energy_parts.
__device__ __forceinline__ float load_parts(const float* parts) {
  const float2 pair = reinterpret_cast<const float2*>(parts)[threadIdx.x % warp_lanes];
  return pair.x + pair.y;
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

  __device__ __forceinline__ float scaled(float x, float weight, float bias) const {
    return (x - mean_) * scale_ * weight + bias;
  }
  __device__ __forceinline__ float operator()(float x, uint32_t i) const {
    return scaled(x, norm_.weight[i], norm_.bias != nullptr ? norm_.bias[i] : 0);
  }

 private:
  Norm norm_;
  float mean_;
  float scale_;
};

// What one element of an Input is computed from. Loading these has no branches, so the loads of several overlap.
struct InputElement {
  float value;
  float partner;  // the norm's weight, or the up value
  float bias;     // of the norm
};

__device__ __forceinline__ InputElement load_element(const Input& input, uint32_t row, uint32_t i) {
  const float* values = input.values + size_t{row} * input.stride;
  const bool normed = input.kind == Input::normed, gated = input.kind == Input::activated && input.rule.gated;
  const float* partners = normed ? input.norm.weight : input.ups + size_t{row} * input.up_stride;
  return {values[i], normed || gated ? partners[i] : 1, input.norm.bias != nullptr ? input.norm.bias[i] : 0};
}

// For the time before the wait.
__device__ __forceinline__ void prefetch_norm(const Input& input) {
  if (input.kind == Input::normed && 32 * threadIdx.x < input.width)
    prefetch_to_l2(input.norm.weight + 32 * threadIdx.x, 16);
}

// One row of an Input. Whole warps construct it.
class InputRow {
 public:
  __device__ __forceinline__ InputRow(const Input& input, uint32_t row)
      : input_(input),
        row_(row),
        normalizer_(
            input.norm, input.kind == Input::normed ? warp_sum(load_parts(input.energy + row * energy_size)) : 1,
            input.norm.bias != nullptr ? warp_sum(load_parts(input.energy + row * energy_size + energy_parts)) : 0,
            input.width) {}

  __device__ __forceinline__ float operator()(const InputElement& element) const {
    return input_.kind == Input::activated ? input_.rule(element.value, element.partner) : normed(element);
  }
  // For an input that has no activation.
  __device__ __forceinline__ float normed(const InputElement& element) const {
    return input_.kind == Input::normed ? normalizer_.scaled(element.value, element.partner, element.bias)
                                        : element.value;
  }
  __device__ __forceinline__ float operator[](uint32_t i) const { return (*this)(load_element(input_, row_, i)); }

 private:
  const Input input_;
  uint32_t row_;
  Normalizer normalizer_;
};

// The uses of one matrix in a batch: those that group_uses listed; or one for each token, among its `matrices`.
struct UseList {
  __device__ __forceinline__ UseList(const uint32_t* counts, const uint32_t* lists, uint32_t tokens, uint32_t matrix,
                                     uint32_t matrices = 1)
      : size(counts != nullptr ? counts[matrix] : tokens),
        uses(counts != nullptr ? lists + matrix * tokens : nullptr),
        first(matrix),
        step(matrices) {}

  __device__ __forceinline__ uint32_t operator[](uint32_t entry) const {
    return uses != nullptr ? uses[entry] : first + entry * step;
  }

  uint32_t size;
  const uint32_t* uses;
  uint32_t first;
  uint32_t step;
};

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
// Word e of the result has byte e of each argument.
__device__ __forceinline__ void transpose_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d, uint32_t (&out)[4]) {
  const uint32_t ab[2] = {prmt(a, b, 0x5140), prmt(a, b, 0x7362)}, cd[2] = {prmt(c, d, 0x5140), prmt(c, d, 0x7362)};
#pragma unroll
  for (int e = 0; e < 4; ++e) out[e] = prmt(ab[e / 2], cd[e / 2], e % 2 == 0 ? 0x5410 : 0x7632);
}

// Takes `offset` off each byte, without borrowing from its neighbour. The bytes are below 128 + offset.
__device__ __forceinline__ uint32_t signed_levels(uint32_t levels, uint32_t offset = codes::level_offset) {
  return (levels + (128 - offset) * 0x01010101) ^ 0x80808080;
}

// A dp4a sum that starts from this is, read as a float, 1.5 * 2^23 plus the sum: no slow conversion is needed.
constexpr int float_sum_start = 0x4B400000;
__device__ __forceinline__ float float_of_sum(int sum) { return __int_as_float(sum) - 12582912.F; }

// A NaN counts as infinite, which fmaxf does not drop. So it reaches a scale, and through that the logits.
__device__ __forceinline__ float magnitude(float value) { return fabsf(value) < INFINITY ? fabsf(value) : INFINITY; }

struct Quantized {
  float scale;
  int total;
};

template <int Words>
__device__ __forceinline__ Quantized quantize(const float (&values)[4 * Words], int (&words)[Words]) {
  float largest = 0;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, magnitude(value));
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

// The Hadamard transform of a value in each lane.
__device__ __forceinline__ float warp_hadamard(float value) {
#pragma unroll
  for (uint32_t distance = 1; distance < warp_lanes; distance *= 2) {
    value = __shfl_xor_sync(all_lanes, value, distance) + ((threadIdx.x & distance) != 0 ? -value : value);
  }
  return value;
}

// Element `index` of the Hadamard transform of every `step`th of the values before `end`.
__device__ __forceinline__ float signed_sum(const float* values, uint32_t step, uint32_t end, uint32_t index) {
  float sum = 0;
#pragma unroll 4
  for (uint32_t from = 0; from < end; from += step)
    sum += __uint_as_float(__float_as_uint(values[from]) ^ __popc(from & index) << 31);
  return sum;
}

// The Hadamard transform of each `chunk` of `count` values, by one block. Starts and ends with a barrier.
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
