#include "gpu/kernels/common.h"
#include "gpu/kernels/convolution.h"

namespace hotrow::gpu {
namespace convolution {

// Input `index` of a run, counting the state's taps - 1 inputs before the run's own.
__device__ __forceinline__ float input_at(const ConvolutionArgs& args, const StateRun& run, uint32_t channel,
                                          uint32_t index) {
  if (index + 1 < args.taps)
    return run.from != no_state ? args.states[run.from][args.history_at + index * args.channels + channel] : 0;
  const size_t at = size_t{run.first_token + index + 1 - args.taps} * args.stride + channel;
  return args.factors != nullptr ? args.inputs[at] * args.factors[at] : args.inputs[at];
}

// Only the thread of a run's first tokens reads its state, and that thread writes the next.
__device__ __forceinline__ void convolve_run(const ConvolutionArgs& args, const StateRun& run, uint32_t channel) {
  const uint32_t tokens = run.end_token - run.first_token, end = min(tokens, (blockIdx.y + 1) * convolved_tokens);
  for (uint32_t i = blockIdx.y * convolved_tokens; i < end; ++i) {
    const size_t token = run.first_token + i;
    float sum = args.bias != nullptr ? __ldg(args.bias + channel) : 0;
#pragma unroll 4
    for (uint32_t tap = 0; tap < args.taps; ++tap) {
      sum = fmaf(__ldg(args.weights + tap * args.channels + channel), input_at(args, run, channel, i + tap), sum);
    }
    if (args.activates != 0) sum = args.activation(sum, 1);
    if (args.gates != nullptr) sum *= args.gates[token * args.stride + channel];
    float& out = args.out[token * args.out_stride + channel];
    out = args.adds != 0 ? out + sum : sum;
  }
  for (uint32_t i = 0; blockIdx.y == 0 && i + 1 < args.taps; ++i) {
    args.states[run.to][args.history_at + i * args.channels + channel] = input_at(args, run, channel, tokens + i);
  }
}

}  // namespace convolution

extern "C" __global__ void __launch_bounds__(block_threads) convolve(ConvolutionArgs args) {
  launch_dependents();
  wait_for_previous_kernel();
  const uint32_t channel = blockIdx.x * block_threads + threadIdx.x;
  for (uint32_t index = blockIdx.z; channel < args.channels && index < args.states.run_count; index += gridDim.z) {
    const StateRun run = args.states.runs[index];
    convolution::convolve_run(args, run, channel);
  }
}

}  // namespace hotrow::gpu
