// The Launcher's recurrent mixers.
#include "gpu/kernels/delta_net.h"
#include "gpu/kernels/device.h"
#include "gpu/kernels/mamba.h"
#include "gpu/model/launcher.h"

namespace hotrow::gpu {
namespace {

// A short run is bound by its launches, so a block takes a whole head and saves one. A long run is bound by
// arithmetic, and small blocks spread that over the multiprocessors.
constexpr size_t longest_short_run = 4, long_run_warps = 4;

}  // namespace

RecurrentStates Launcher::states_of(size_t layer) const {
  const CacheMemory& cache = weights_.cache();
  return {.pool = cache.states(layer),
          .state_floats = cache.layout().layers[layer].state_bytes / sizeof(float),
          .runs = work_.state_runs,
          .run_count = schedule_.runs};
}

void Launcher::run_delta_net(size_t layer) {
  const DeltaNetSpec& spec = config_.specs[layer].delta_net();
  const PerVector<const float*>& vectors = weights_.layer(layer).vectors;
  const DeltaNetArgs args{.inputs = work_.qkv,
                          .stride = output_stride(config_.specs[layer].mixer_input()),
                          .tokens = tokens_,
                          .key_heads = narrow(spec.key_heads),
                          .value_heads = narrow(spec.value_heads),
                          .key_size = narrow(spec.key_size),
                          .value_size = narrow(spec.value_size),
                          .taps = narrow(spec.taps),
                          .tiled_heads = static_cast<uint32_t>(spec.tiled_heads),
                          .channels = narrow(spec.channels()),
                          .first_beta = narrow(spec.first_beta()),
                          .first_time_step = narrow(spec.first_time_step()),
                          .convolution = vectors[Vector::convolution],
                          .activation = {.activation = config_.neuron.activation, .gated = false},
                          .length_epsilon = DeltaNetSpec::length_epsilon,
                          .decay_rates = vectors[Vector::decay_rate],
                          .time_step_biases = vectors[Vector::time_step_bias],
                          .norm_weights = vectors[Vector::state_norm],
                          .norm_epsilon = config_.norm_epsilon,
                          .sigmoid_gate = static_cast<uint32_t>(spec.sigmoid_gate),
                          .states = states_of(layer),
                          .head_state_floats = narrow(spec.head_state_floats()),
                          .queries_and_keys = scratch_of(layer).queries,
                          .out = work_.attended};
  const bool overlap = tokens_ == 1;
  const size_t token_blocks = divide_up(tokens_, block_threads / warp_lanes);

  const bool has_inner_tokens = schedule_.longest_run >= delta_max_taps;
  const size_t slices = 2 * spec.key_heads + divide_up(spec.values(), delta_slice);
  const size_t inner_blocks = has_inner_tokens ? divide_up(token_blocks, schedule_.runs_at_once) : 0;
  const Extent slice_grid(slices, 1 + inner_blocks, schedule_.runs_at_once);
  stream_.launch(kernels_.convolve_delta_inputs,
                 {slice_grid, has_inner_tokens ? block_threads : size_t{warp_lanes}, 0, overlap}, args);

  const size_t strips = divide_up(spec.value_size, delta_strip);
  const bool whole_heads = schedule_.longest_run <= longest_short_run && strips * warp_lanes <= delta_max_threads;
  const size_t warps = whole_heads ? strips : long_run_warps;
  const Extent strip_grid(divide_up(strips, warps), spec.value_heads, schedule_.runs_at_once);
  const size_t staged_bytes = warps * delta_staged_tokens * delta_strip * sizeof(float);
  stream_.launch(kernels_.apply_delta_rule, {strip_grid, warps * warp_lanes, staged_bytes, overlap}, args);
  if (strip_grid.x == 1) return;
  stream_.launch(kernels_.gate_delta_outputs, {{spec.value_heads, token_blocks}, block_threads, 0, overlap}, args);
}

// `args` has all but the filter's sizes and the states.
void Launcher::convolve(size_t layer, const ConvolutionSpec& filter, ConvolutionArgs args) {
  static_assert(ConvolutionSpec::max_taps <= convolved_tokens);
  args.channels = narrow(filter.channels);
  args.taps = narrow(filter.taps);
  args.states = states_of(layer);
  const Extent grid(divide_up(filter.channels, block_threads), divide_up(schedule_.longest_run, convolved_tokens),
                    schedule_.runs_at_once);
  stream_.launch(kernels_.convolve, {grid, block_threads, 0, true}, args);
}

// `args` has what the mixer adds to the convolution.
void Launcher::convolve_mixer_inputs(size_t layer, ConvolutionArgs args) {
  const LayerSpec& spec = config_.specs[layer];
  const ConvolutionSpec filter = spec.convolution();
  args.stride = output_stride(spec.mixer_input());
  args.weights = weights_.layer(layer).vectors[Vector::convolution];
  args.bias = weights_.layer(layer).vectors[Vector::convolution_bias];
  args.history_at = narrow(spec.state_floats() - filter.history_floats());
  args.out_stride = narrow(filter.channels);
  convolve(layer, filter, args);
}

void Launcher::run_short_convolution(size_t layer) {
  const size_t channels = config_.specs[layer].convolution().channels;
  convolve_mixer_inputs(
      layer,
      {.inputs = work_.qkv + 2 * channels, .factors = work_.qkv, .gates = work_.qkv + channels, .out = work_.attended});
}

void Launcher::run_mamba(size_t layer) {
  const MambaSpec& spec = config_.specs[layer].mamba();
  const PerVector<const float*>& vectors = weights_.layer(layer).vectors;
  float* convolved = scratch_of(layer).values;
  convolve_mixer_inputs(layer, {.inputs = work_.qkv + spec.x_of(0),
                                .activates = 1,
                                .activation = {.activation = spec.activation, .gated = false},
                                .out = convolved});
  const MambaArgs args{.inputs = work_.qkv,
                       .stride = output_stride(config_.specs[layer].mixer_input()),
                       .first_time_step = narrow(spec.first_time_step()),
                       .convolved = convolved,
                       .channels = narrow(spec.convolution().channels),
                       .heads = narrow(spec.heads),
                       .head_size = narrow(spec.head_size),
                       .groups = narrow(spec.groups),
                       .state_size = narrow(spec.state_size),
                       .least_time_step = spec.least_time_step,
                       .most_time_step = spec.most_time_step,
                       .time_step_biases = vectors[Vector::time_step_bias],
                       .decay_rates = vectors[Vector::decay_rate],
                       .skips = vectors[Vector::skip],
                       .norm = {.weight = vectors[Vector::state_norm], .epsilon = config_.norm_epsilon},
                       .states = states_of(layer),
                       .head_state_floats = narrow(spec.head_state_floats()),
                       .out = work_.attended};
  const Extent grid(divide_up(spec.head_size, mamba_strip * scan_threads / warp_lanes), spec.heads,
                    schedule_.runs_at_once);
  stream_.launch(kernels_.scan_states, {grid, scan_threads, 0, true}, args);
  const size_t threads = std::min<size_t>(round_up(spec.group_size(), warp_lanes), widest_block);
  stream_.launch(kernels_.gate_mamba_outputs, {{spec.groups, tokens_}, threads, 0, true}, args);
}

}  // namespace hotrow::gpu
