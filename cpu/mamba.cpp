#include "cpu/mamba.h"

#include <algorithm>
#include <array>

namespace hotrow::cpu {
namespace {

// Their x, B and C stay in the second cache while each block of a head's columns takes them.
constexpr size_t scan_tokens = 64;

}  // namespace

void Mamba::prepare_channels(size_t layer, size_t first, RowsView inputs) const {
  const MambaSpec& spec = model_.config.specs[layer].mamba();
  const size_t count = std::min(Convolution::max_channels, spec.convolution().channels - first);
  const RowsView channels = inputs.from_column(spec.x_of(0));
  states_.convolve(layer, first, count, channels);
  for (size_t token = 0; token < states_.tokens(); ++token) {
    team_.kernels().activate({.activation = spec.activation, .gated = false}, channels[token] + first, nullptr, count);
  }
}

void Mamba::scan_head(size_t layer, size_t head, RowsView inputs, RowsView out) const {
  const MambaSpec& spec = model_.config.specs[layer].mamba();
  const auto& vectors = model_.layers[layer].vectors;
  const float bias = vectors[Vector::time_step_bias][head], rate = vectors[Vector::decay_rate][head];
  const size_t floats = spec.head_state_floats(), group = spec.group_of(head);
  states_.for_each_run(layer, head * floats, floats, [&](size_t token, size_t end, float* state) {
    for (; token < end; token += scan_tokens) {
      const size_t count = std::min(scan_tokens, end - token);
      std::array<float, scan_tokens> time_steps, decays;
      for (size_t i = 0; i < count; ++i) {
        time_steps[i] = spec.time_step(inputs[token + i][spec.first_time_step() + head] + bias);
        decays[i] = decay_over(time_steps[i], rate);
      }
      team_.kernels().scan_state({.state = state,
                                  .state_size = spec.state_size,
                                  .head_size = spec.head_size,
                                  .tokens = count,
                                  .x = inputs[token] + spec.x_of(head),
                                  .b = inputs[token] + spec.b_of(group),
                                  .c = inputs[token] + spec.c_of(group),
                                  .stride = inputs.stride,
                                  .time_steps = time_steps.data(),
                                  .decays = decays.data(),
                                  .skip = vectors[Vector::skip][head],
                                  .out = out[token] + head * spec.head_size,
                                  .out_stride = out.stride});
    }
  });
}

void Mamba::gate_and_normalize(size_t layer, float* gates, float* out) const {
  const MambaSpec& spec = model_.config.specs[layer].mamba();
  const std::vector<float>& weight = model_.layers[layer].vectors[Vector::state_norm];
  team_.kernels().activate({.activation = Activation::silu}, gates, out, spec.values());
  for (size_t first = 0; first < spec.values(); first += spec.group_size()) {
    team_.kernels().normalize(gates + first, {&weight[first], nullptr, spec.group_size(), model_.config.norm_epsilon},
                              out + first);
  }
}

uint64_t Mamba::run(size_t layer, RowsView inputs, RowsView out) const {
  const MambaSpec& spec = model_.config.specs[layer].mamba();
  team_.run(divide_up(spec.convolution().channels, Convolution::max_channels), [&](size_t block, size_t /*thread*/) {
    prepare_channels(layer, block * Convolution::max_channels, inputs);
  });
  team_.run(spec.heads, [&](size_t head, size_t /*thread*/) { scan_head(layer, head, inputs, out); });
  team_.run(states_.tokens(),
            [&](size_t token, size_t /*thread*/) { gate_and_normalize(layer, inputs[token], out[token]); });
  return states_.bytes_seen(layer);
}

}  // namespace hotrow::cpu
