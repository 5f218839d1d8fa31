#include "cpu/recurrent_states.h"

#include <algorithm>

namespace hotrow::cpu {

static_assert(ConvolutionSpec::max_taps <= Convolution::max_taps && max_head_size <= Convolution::max_channels);

RecurrentStates::RecurrentStates(const Kernels& kernels, const Model& model, const KvCache& cache,
                                 const MixerSpec& mixer)
    : kernels_(kernels), model_(model), cache_(cache) {
  for (const LayerSpec& layer : model.config.specs) {
    states_.emplace_back(layer.mixer.index() == mixer.index() ? cache.layout().states() * layer.state_floats() : 0);
  }
}

void RecurrentStates::for_each_run(size_t layer, size_t first, size_t count,
                                   FunctionRef<void(size_t token, size_t end, float* part)> action) const {
  const size_t state_floats = model_.config.specs[layer].state_floats();
  const auto part_of = [&](Page state) { return states_[layer].data() + state * state_floats + first; };
  const std::span<const StateUpdate> updates = cache_.state_updates();
  for (size_t token = 0; token < updates.size();) {
    const auto [from, to] = updates[token];
    size_t end = token + 1;
    while (end < updates.size() && updates[end].from == to && updates[end].to == to) ++end;
    if (from == no_page) {
      std::fill_n(part_of(to), count, 0.F);
    } else if (from != to) {
      std::copy_n(part_of(from), count, part_of(to));
    }
    action(token, end, part_of(to));
    token = end;
  }
}

void RecurrentStates::convolve(size_t layer, size_t first, size_t count, RowsView values) const {
  const LayerSpec& spec = model_.config.specs[layer];
  const ConvolutionSpec convolution = spec.convolution();
  const auto& vectors = model_.layers[layer].vectors;
  const size_t kept = convolution.taps - 1, first_history = spec.state_floats() - convolution.history_floats();
  for_each_run(layer, first_history + kept * first, kept * count, [&](size_t token, size_t end, float* history) {
    kernels_.convolve({.weights = &vectors[Vector::convolution][first],
                       .weight_stride = convolution.channels,
                       .bias = convolution.has_bias ? &vectors[Vector::convolution_bias][first] : nullptr,
                       .taps = convolution.taps,
                       .channels = count,
                       .history = history,
                       .values = values[token] + first,
                       .stride = values.stride,
                       .tokens = end - token});
  });
}

}  // namespace hotrow::cpu
