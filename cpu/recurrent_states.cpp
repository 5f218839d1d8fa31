#include "cpu/recurrent_states.h"

#include <algorithm>

namespace hotrow::cpu {
namespace {

std::vector<StateShape> shapes_of_mixer(const ModelConfig& config, const MixerSpec& mixer) {
  std::vector<StateShape> shapes(config.specs.size());
  for (const LayerSpec& layer : config.specs) {
    if (layer.mixer.index() == mixer.index()) shapes[layer.index] = {layer.state_floats(), layer.convolution()};
  }
  return shapes;
}

}  // namespace

static_assert(ConvolutionSpec::max_taps <= Convolution::max_taps && max_head_size <= Convolution::max_channels);

RecurrentStates::RecurrentStates(const Kernels& kernels, const Model& model, const KvCache& cache,
                                 const MixerSpec& mixer)
    : RecurrentStates(kernels, model, cache, shapes_of_mixer(model.config, mixer)) {}

RecurrentStates::RecurrentStates(const Kernels& kernels, const Model& model, const KvCache& cache,
                                 std::vector<StateShape> shapes)
    : kernels_(kernels), model_(model), cache_(cache), shapes_(std::move(shapes)) {
  for (const StateShape& shape : shapes_) states_.emplace_back(cache.layout().states() * shape.floats);
}

void RecurrentStates::for_each_run(size_t layer, size_t first, size_t count,
                                   FunctionRef<void(size_t token, size_t end, float* part)> action) const {
  const size_t state_floats = shapes_[layer].floats;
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
  const StateShape& shape = shapes_[layer];
  const ConvolutionSpec& convolution = shape.convolution;
  const auto& vectors = model_.layers[layer].vectors;
  const size_t kept = convolution.taps - 1, first_history = shape.floats - convolution.history_floats();
  for_each_run(layer, first_history + kept * first, kept * count, [&](size_t token, size_t end, float* history) {
    kernels_.convolve({.weights = &vectors[shape.weights][first],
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
