// Gated DeltaNet. The convolution takes a prompt's tokens in parallel. The delta rule takes them in order, with the
// state in registers, and is parallel over the state's columns.
#include "gpu/kernels/common.h"
#include "gpu/kernels/delta_net.h"
#include "runtime/model/config.h"

namespace hotrow::gpu {
namespace delta_net {

constexpr uint32_t lane_channels = delta_slice / warp_lanes;
constexpr uint32_t history_size = delta_max_taps - 1;

// In a strip, a lane has a pair of columns of every `row_lanes`th row.
constexpr uint32_t pair_lanes = delta_strip / 2, row_lanes = warp_lanes / pair_lanes;
constexpr uint32_t lane_rows = delta_max_key_size / row_lanes;
constexpr uint32_t key_quads = delta_max_key_size / 4;

__device__ __forceinline__ uint32_t lane_index() { return threadIdx.x % warp_lanes; }
__device__ __forceinline__ uint32_t warp_index() { return threadIdx.x / warp_lanes; }
__device__ __forceinline__ uint32_t block_warps() { return blockDim.x / warp_lanes; }

// Where an element of a query or a key is kept, so that a lane of the delta rule reads four of its rows at once.
__device__ __forceinline__ uint32_t place_of_row(uint32_t row) {
  const uint32_t turn = row / row_lanes;
  return (turn / 4 * row_lanes + row % row_lanes) * 4 + turn % 4;
}

__device__ __forceinline__ float* head_output(const DeltaNetArgs& args, uint32_t token, uint32_t head) {
  return args.out + (size_t{token} * args.value_heads + head) * args.value_size;
}

// `head` counts those of the queries, then those of the keys.
__device__ __forceinline__ float* query_or_key(const DeltaNetArgs& args, uint32_t token, uint32_t head) {
  return args.queries_and_keys + (size_t{token} * 2 * args.key_heads + head) * delta_max_key_size;
}

// A warp's slice of the channels, and their last inputs. With fewer taps than the most, the oldest have no weight.
class Convolution {
 public:
  __device__ __forceinline__ explicit Convolution(const DeltaNetArgs& args)
      : args_(args), first_value_(2 * args.key_heads * args.key_size), unused_taps_(delta_max_taps - args.taps) {
    first_ = has_values() ? first_value_ + (blockIdx.x - 2 * args.key_heads) * delta_slice : blockIdx.x * args.key_size;
    size_ = has_values() ? min(delta_slice, args.channels - first_) : args.key_size;
#pragma unroll
    for (uint32_t tap = 0; tap < delta_max_taps; ++tap)
      load(args.convolution + (tap - unused_taps_) * args.channels, tap >= unused_taps_, weights_[tap]);
  }

  __device__ __forceinline__ void push(uint32_t token) {
#pragma unroll
    for (uint32_t tap = 0; tap < history_size; ++tap) {
#pragma unroll
      for (uint32_t i = 0; i < lane_channels; ++i) window_[tap][i] = window_[tap + 1][i];
    }
    load(args_.inputs + size_t{token} * args_.stride, true, window_[history_size]);
  }

  // For the token that was pushed last.
  __device__ __forceinline__ void write_outputs(uint32_t token) const {
    float sums[lane_channels] = {}, energy = 0;
#pragma unroll
    for (uint32_t i = 0; i < lane_channels; ++i) {
#pragma unroll
      for (uint32_t tap = 0; tap < delta_max_taps; ++tap) sums[i] = fmaf(weights_[tap][i], window_[tap][i], sums[i]);
      sums[i] = element(i) < size_ ? args_.activation(sums[i], 1) : 0;
      energy = fmaf(sums[i], sums[i], energy);
    }
    if (has_values()) return store(head_output(args_, token, 0) + (first_ - first_value_), sums);
    const float length = blockIdx.x < args_.key_heads ? rsqrtf(static_cast<float>(size_)) : 1;
    const float scale = length * rsqrtf(warp_sum(energy) + args_.length_epsilon);
#pragma unroll
    for (uint32_t i = 0; i < lane_channels; ++i)
      query_or_key(args_, token, blockIdx.x)[place_of_row(element(i))] = sums[i] * scale;
  }

  __device__ __forceinline__ void load_history(uint32_t state) {
#pragma unroll
    for (uint32_t tap = 0; tap < history_size; ++tap) {
      const bool kept = state != no_state && tap >= unused_taps_;
      load(kept ? history(state, tap) : nullptr, kept, window_[tap + 1]);
    }
  }

  __device__ __forceinline__ void store_history(uint32_t state) const {
#pragma unroll
    for (uint32_t tap = 0; tap < history_size; ++tap) {
      if (tap >= unused_taps_) store(history(state, tap) + first_, window_[tap + 1]);
    }
  }

 private:
  using Channels = float[lane_channels];

  __device__ __forceinline__ static uint32_t element(uint32_t i) { return i * warp_lanes + lane_index(); }
  __device__ __forceinline__ bool has_values() const { return blockIdx.x >= 2 * args_.key_heads; }
  __device__ __forceinline__ float* history(uint32_t state, uint32_t tap) const {
    return args_.states[state] + args_.value_heads * args_.head_state_floats + (tap - unused_taps_) * args_.channels;
  }
  // `all` has every channel. Gives zeros unless it is `present`.
  __device__ __forceinline__ void load(const float* all, bool present, Channels& to) const {
#pragma unroll
    for (uint32_t i = 0; i < lane_channels; ++i) to[i] = present && element(i) < size_ ? all[first_ + element(i)] : 0;
  }
  __device__ __forceinline__ void store(float* slice, const Channels& from) const {
#pragma unroll
    for (uint32_t i = 0; i < lane_channels; ++i) {
      if (element(i) < size_) slice[element(i)] = from[i];
    }
  }

  const DeltaNetArgs& args_;
  uint32_t first_value_;
  uint32_t unused_taps_;
  uint32_t first_;  // channel
  uint32_t size_;
  Channels weights_[delta_max_taps];
  Channels window_[delta_max_taps] = {};  // the oldest first
};

// The tokens that see inputs from before their run, and what the run leaves for later ones.
__device__ __forceinline__ void convolve_ends(const StateRun& run, Convolution& convolution) {
  convolution.load_history(run.from);
  const uint32_t first_inner = min(run.first_token + history_size, run.end_token);
  for (uint32_t token = run.first_token; token < first_inner; ++token) {
    convolution.push(token);
    convolution.write_outputs(token);
  }
  const uint32_t unseen = min(run.end_token - first_inner, history_size);
  for (uint32_t token = run.end_token - unseen; token < run.end_token; ++token) convolution.push(token);
  convolution.store_history(run.to);
}

// Any other token needs no state.
__device__ __forceinline__ void convolve_inner(const StateRun* runs, uint32_t token, Convolution& convolution) {
  while (runs->end_token <= token) ++runs;
  if (token < runs->first_token + history_size) return;
#pragma unroll
  for (uint32_t tap = 0; tap < delta_max_taps; ++tap) convolution.push(token - history_size + tap);
  convolution.write_outputs(token);
}

// What a block needs of each of its next tokens.
struct Staged {
  float4 queries_and_keys[2 * delta_staged_tokens][key_quads];  // each query, then its key
  float betas[delta_staged_tokens];
  float decays[delta_staged_tokens];
};

__device__ __forceinline__ uint32_t strip_index() { return blockIdx.x * block_warps() + warp_index(); }
// [delta_staged_tokens, delta_strip]
__device__ __forceinline__ float* staged_values() {
  return dynamic_shared<float>() + warp_index() * delta_staged_tokens * delta_strip;
}

// A warp copies a whole vector with each load, and has several in flight before it stores any.
__device__ __forceinline__ void stage_queries_and_keys(const DeltaNetArgs& args, uint32_t first, uint32_t count,
                                                       Staged& staged) {
  constexpr uint32_t in_flight = 4;
  const uint32_t head = blockIdx.y;
  const uint32_t key_head = args.tiled_heads != 0 ? head % args.key_heads : head / (args.value_heads / args.key_heads);
  const float4* quads = reinterpret_cast<const float4*>(query_or_key(args, first, key_head)) + lane_index();
  const uint32_t stride = args.key_heads * key_quads;  // from a query to its key, and on to the next token's query
  for (uint32_t start = warp_index() * in_flight; start < 2 * count; start += block_warps() * in_flight) {
    float4 loaded[in_flight];
#pragma unroll
    for (uint32_t i = 0; i < in_flight; ++i) loaded[i] = quads[min(start + i, 2 * count - 1) * stride];
#pragma unroll
    for (uint32_t i = 0; i < in_flight; ++i) staged.queries_and_keys[start + i][lane_index()] = loaded[i];
  }
}

// Starts and ends with a barrier.
__device__ __forceinline__ void stage(const DeltaNetArgs& args, uint32_t first, uint32_t count, Staged& staged) {
  __syncthreads();
  const uint32_t head = blockIdx.y;
  const float* input = args.inputs + size_t{first + min(threadIdx.x, count - 1)} * args.stride + head;
  const float beta = input[args.first_beta], time_step = input[args.first_time_step];
  const float rate = args.decay_rates[head], time_step_bias = args.time_step_biases[head];
  constexpr uint32_t tokens_at_once = warp_lanes / delta_strip;
  const uint32_t column = strip_index() * delta_strip + lane_index() % delta_strip;
  float values[delta_staged_tokens / tokens_at_once];
#pragma unroll
  for (uint32_t i = 0; i < delta_staged_tokens / tokens_at_once; ++i) {
    const uint32_t token = i * tokens_at_once + lane_index() / delta_strip;
    values[i] = token < count && column < args.value_size ? head_output(args, first + token, head)[column] : 0;
  }
  stage_queries_and_keys(args, first, count, staged);
#pragma unroll
  for (uint32_t i = 0; i < delta_staged_tokens / tokens_at_once; ++i)
    staged_values()[i * warp_lanes + lane_index()] = values[i];
  if (threadIdx.x < count) {
    staged.betas[threadIdx.x] = RouterRule::logistic(beta);
    staged.decays[threadIdx.x] = expf(rate * softplus(time_step + time_step_bias));
  }
  __syncthreads();
}

// A lane's part of a strip. Rows past the key's size stay zero.
class Strip {
 public:
  __device__ __forceinline__ static float2* in_state(const DeltaNetArgs& args, uint32_t state) {
    const uint32_t offset = blockIdx.y * args.head_state_floats + strip_index() * args.key_size * delta_strip;
    return reinterpret_cast<float2*>(args.states[state] + offset);
  }

  __device__ __forceinline__ Strip(const DeltaNetArgs& args, uint32_t state) {
#pragma unroll
    for (uint32_t i = 0; i < lane_rows; ++i) {
      const bool kept = state != no_state && row(i) < args.key_size;
      pairs_[i] = kept ? in_state(args, state)[i * warp_lanes + lane_index()] : make_float2(0, 0);
    }
  }

  __device__ __forceinline__ void store(const DeltaNetArgs& args, uint32_t state) const {
#pragma unroll
    for (uint32_t i = 0; i < lane_rows; ++i) {
      if (row(i) < args.key_size) in_state(args, state)[i * warp_lanes + lane_index()] = pairs_[i];
    }
  }

  // Takes a staged token through the delta rule. Returns its outputs in the lane's columns.
  __device__ __forceinline__ float2 update(const Staged& staged, uint32_t token) {
    float query[lane_rows], key[lane_rows];
    read_rows(staged.queries_and_keys[2 * token + 1], key);
    const float2 value =
        reinterpret_cast<const float2*>(staged_values())[token * pair_lanes + lane_index() % pair_lanes];
    const float beta = staged.betas[token], decay = staged.decays[token];
    const float2 recalled = times(key);
    const float2 delta =
        make_float2(beta * fmaf(-decay, recalled.x, value.x), beta * fmaf(-decay, recalled.y, value.y));
#pragma unroll
    for (uint32_t i = 0; i < lane_rows; ++i)
      pairs_[i] = make_float2(fmaf(key[i], delta.x, decay * pairs_[i].x), fmaf(key[i], delta.y, decay * pairs_[i].y));
    read_rows(staged.queries_and_keys[2 * token], query);
    return times(query);
  }

 private:
  __device__ __forceinline__ static uint32_t row(uint32_t i) { return i * row_lanes + lane_index() / pair_lanes; }

  __device__ __forceinline__ static void read_rows(const float4* vector, float (&rows)[lane_rows]) {
#pragma unroll
    for (uint32_t i = 0; i < lane_rows; i += 4) {
      const float4 quad = vector[place_of_row(row(i)) / 4];
      rows[i] = quad.x;
      rows[i + 1] = quad.y;
      rows[i + 2] = quad.z;
      rows[i + 3] = quad.w;
    }
  }

  // The dot product of each whole column with a vector. Two sums for each halve the chain of dependent additions.
  __device__ __forceinline__ float2 times(const float (&rows)[lane_rows]) const {
    float2 sums[2] = {};
#pragma unroll
    for (uint32_t i = 0; i < lane_rows; ++i)
      sums[i % 2] = make_float2(fmaf(rows[i], pairs_[i].x, sums[i % 2].x), fmaf(rows[i], pairs_[i].y, sums[i % 2].y));
    float2 sum = make_float2(sums[0].x + sums[1].x, sums[0].y + sums[1].y);
#pragma unroll
    for (int distance = pair_lanes; distance < warp_lanes; distance *= 2) {
      sum.x += __shfl_xor_sync(all_lanes, sum.x, distance);
      sum.y += __shfl_xor_sync(all_lanes, sum.y, distance);
    }
    return sum;
  }

  float2 pairs_[lane_rows];
};

__device__ __forceinline__ void apply_to_run(const DeltaNetArgs& args, const StateRun& run, Staged& staged) {
  const uint32_t column = strip_index() * delta_strip + 2 * lane_index();
  const uint32_t written = lane_index() < pair_lanes && column < args.value_size ? args.value_size - column : 0;
  Strip strip(args, run.from);
  for (uint32_t first = run.first_token; first < run.end_token; first += delta_staged_tokens) {
    const uint32_t count = min(delta_staged_tokens, run.end_token - first);
    stage(args, first, count, staged);
#pragma unroll 1
    for (uint32_t token = 0; token < count; ++token) {
      const float2 outputs = strip.update(staged, token);
      float* out = head_output(args, first + token, blockIdx.y) + column;
      if (written > 0) out[0] = outputs.x;
      if (written > 1) out[1] = outputs.y;
    }
  }
  strip.store(args, run.to);
}

// A whole warp calls it. Lanes past the head's end repeat its last element, so that no branch keeps loads apart.
__device__ __forceinline__ void gate_head(const DeltaNetArgs& args, uint32_t token, uint32_t head) {
  constexpr uint32_t turns = max_head_size / warp_lanes;
  float* out = head_output(args, token, head);
  const float* gate_inputs = args.inputs + size_t{token} * args.stride + args.channels + head * args.value_size;
  float outputs[turns], gates[turns], weights[turns], energy = 0;
#pragma unroll
  for (uint32_t turn = 0; turn < turns; ++turn) {
    const uint32_t i = turn * warp_lanes + lane_index(), safe = min(i, args.value_size - 1);
    outputs[turn] = out[safe];
    gates[turn] = gate_inputs[safe];
    weights[turn] = args.norm_weights[safe];
    if (i == safe) energy = fmaf(outputs[turn], outputs[turn], energy);
  }
  const float scale = rsqrtf(warp_sum(energy) / static_cast<float>(args.value_size) + args.norm_epsilon);
#pragma unroll
  for (uint32_t turn = 0; turn < turns; ++turn) {
    const uint32_t i = turn * warp_lanes + lane_index();
    const float gate = __fdividef(args.sigmoid_gate != 0 ? 1 : gates[turn], 1 + __expf(-gates[turn]));
    if (i < args.value_size) out[i] = outputs[turn] * scale * weights[turn] * gate;
  }
}

}  // namespace delta_net

extern "C" __global__ void __launch_bounds__(block_threads) convolve_delta_inputs(DeltaNetArgs args) {
  using namespace delta_net;
  launch_dependents();
  Convolution convolution(args);
  wait_for_previous_kernel();
  if (blockIdx.y > 0) {
    const uint32_t token = ((blockIdx.y - 1) * gridDim.z + blockIdx.z) * block_warps() + warp_index();
    if (token < args.tokens) convolve_inner(args.states.runs, token, convolution);
  } else if (warp_index() == 0) {
    for (uint32_t index = blockIdx.z; index < args.states.run_count; index += gridDim.z) {
      const StateRun run = args.states.runs[index];
      convolve_ends(run, convolution);
    }
  }
}

// The bound leaves registers for five blocks of four warps, so that 32 heads are one wave on 28 multiprocessors.
extern "C" __global__ void __launch_bounds__(5 * 4 * warp_lanes) apply_delta_rule(DeltaNetArgs args) {
  using namespace delta_net;
  __shared__ Staged staged;
  launch_dependents();
  // Before the wait this may still be the last batch's run, which is good enough for a hint.
  const uint32_t likely_state = __ldcg(&args.states.runs[blockIdx.z].from);
  constexpr uint32_t line_rows = 128 / sizeof(float) / delta_strip;
  if (likely_state != no_state && lane_index() * line_rows < args.key_size)
    prefetch_to_l2(Strip::in_state(args, likely_state) + lane_index() * line_rows * pair_lanes, 16);
  wait_for_previous_kernel();

  for (uint32_t index = blockIdx.z; index < args.states.run_count; index += gridDim.z) {
    const StateRun run = args.states.runs[index];
    apply_to_run(args, run, staged);
    if (gridDim.x > 1) continue;
    __syncthreads();
    for (uint32_t token = run.first_token + warp_index(); token < run.end_token; token += block_warps())
      gate_head(args, token, blockIdx.y);
  }
}

extern "C" __global__ void __launch_bounds__(block_threads) gate_delta_outputs(DeltaNetArgs args) {
  using namespace delta_net;
  launch_dependents();
  wait_for_previous_kernel();
  const uint32_t token = blockIdx.y * block_warps() + warp_index();
  if (token < args.tokens) gate_head(args, token, blockIdx.x);
}

}  // namespace hotrow::gpu
