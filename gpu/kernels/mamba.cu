// Mamba-2. The scan takes tokens in order, with the state in registers, and is parallel over the state's columns.
#include "gpu/kernels/common.h"
#include "gpu/kernels/mamba.h"

namespace hotrow::gpu {
namespace mamba {

// In a strip, a lane has a pair of columns of every `row_lanes`th row.
constexpr uint32_t pair_lanes = mamba_strip / 2, row_lanes = warp_lanes / pair_lanes;
constexpr uint32_t lane_rows = mamba_max_state_size / row_lanes;

__device__ __forceinline__ uint32_t strip_index() { return (blockIdx.x * scan_threads + threadIdx.x) / warp_lanes; }
__device__ __forceinline__ uint32_t row_of(uint32_t i) { return i * row_lanes + threadIdx.x % warp_lanes / pair_lanes; }
__device__ __forceinline__ uint32_t first_column() {
  return strip_index() * mamba_strip + threadIdx.x % pair_lanes * 2;
}

// What a lane needs of a token; zeros past the sizes.
struct ScanInput {
  float b[lane_rows];
  float c[lane_rows];
  float x[2];
  float time_step;  // before its bias
};

__device__ __forceinline__ ScanInput load_token(const MambaArgs& args, size_t token) {
  const uint32_t head = blockIdx.y, group = head / (args.heads / args.groups);
  const float* x = args.convolved + token * args.channels;
  const float *b = x + args.heads * args.head_size + group * args.state_size, *c = b + args.groups * args.state_size;
  ScanInput input;
#pragma unroll
  for (uint32_t i = 0; i < lane_rows; ++i) {
    input.b[i] = row_of(i) < args.state_size ? b[row_of(i)] : 0;
    input.c[i] = row_of(i) < args.state_size ? c[row_of(i)] : 0;
  }
#pragma unroll
  for (uint32_t j = 0; j < 2; ++j)
    input.x[j] = first_column() + j < args.head_size ? x[head * args.head_size + first_column() + j] : 0;
  input.time_step = args.inputs[token * args.stride + args.first_time_step + head];
  return input;
}

__device__ __forceinline__ float2* strip_in(const MambaArgs& args, uint32_t state) {
  const uint32_t offset = blockIdx.y * args.head_state_floats + strip_index() * args.state_size * mamba_strip;
  return reinterpret_cast<float2*>(args.states[state] + offset) + threadIdx.x % warp_lanes;
}

// Each token is loaded while the one before is computed.
__device__ __forceinline__ void scan_run(const MambaArgs& args, const StateRun& run) {
  const uint32_t head = blockIdx.y;
  const float bias = __ldg(args.time_step_biases + head), rate = __ldg(args.decay_rates + head),
              skip = __ldg(args.skips + head);
  float2 state[lane_rows];
#pragma unroll
  for (uint32_t i = 0; i < lane_rows; ++i) {
    const bool kept = run.from != no_state && row_of(i) < args.state_size;
    state[i] = kept ? strip_in(args, run.from)[i * warp_lanes] : make_float2(0, 0);
  }
  ScanInput next = load_token(args, run.first_token);
#pragma unroll 2
  for (uint32_t token = run.first_token; token < run.end_token; ++token) {
    const ScanInput input = next;
    next = load_token(args, min(token + 1, run.end_token - 1));
    const float step = fminf(fmaxf(softplus(input.time_step + bias), args.least_time_step), args.most_time_step);
    const float decay = expf(step * rate), added[2] = {step * input.x[0], step * input.x[1]};
    float sums[2] = {};
#pragma unroll
    for (uint32_t i = 0; i < lane_rows; ++i) {
      state[i] =
          make_float2(fmaf(input.b[i], added[0], decay * state[i].x), fmaf(input.b[i], added[1], decay * state[i].y));
      sums[0] = fmaf(input.c[i], state[i].x, sums[0]);
      sums[1] = fmaf(input.c[i], state[i].y, sums[1]);
    }
    float* out = args.out + (size_t{token} * args.heads + head) * args.head_size + first_column();
#pragma unroll
    for (uint32_t j = 0; j < 2; ++j) {
#pragma unroll
      for (uint32_t distance = pair_lanes; distance < warp_lanes; distance *= 2)
        sums[j] += __shfl_xor_sync(all_lanes, sums[j], distance);
      if (row_of(0) == 0 && first_column() + j < args.head_size) out[j] = fmaf(skip, input.x[j], sums[j]);
    }
  }
#pragma unroll
  for (uint32_t i = 0; i < lane_rows; ++i) {
    if (row_of(i) < args.state_size) strip_in(args, run.to)[i * warp_lanes] = state[i];
  }
}

}  // namespace mamba

extern "C" __global__ void __launch_bounds__(scan_threads, 3) scan_states(MambaArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  if (mamba::strip_index() * mamba_strip >= args.head_size) return;
  for (uint32_t index = blockIdx.z; index < args.states.run_count; index += gridDim.z) {
    const StateRun run = args.states.runs[index];
    mamba::scan_run(args, run);
  }
}

extern "C" __global__ void __launch_bounds__(widest_block) gate_mamba_outputs(MambaArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  const uint32_t size = args.heads * args.head_size / args.groups, first = blockIdx.x * size;
  const float* gates = args.inputs + size_t{blockIdx.y} * args.stride;
  float* out = args.out + size_t{blockIdx.y} * args.groups * size;
  float energy = 0;
  for (uint32_t i = first + threadIdx.x; i < first + size; i += blockDim.x) {
    out[i] = NeuronRule{.activation = Activation::silu}(gates[i], out[i]);
    energy += out[i] * out[i];
  }
  const Normalizer normalizer(args.norm, block_sum(energy), 0, size);
  for (uint32_t i = first + threadIdx.x; i < first + size; i += blockDim.x) out[i] = normalizer(out[i], i);
}

}  // namespace hotrow::gpu
