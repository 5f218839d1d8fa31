#include "cpu/short_convolution.h"

#include <algorithm>

namespace hotrow::cpu {

uint64_t ShortConvolution::run(size_t layer, RowsView inputs, RowsView out) const {
  const size_t channels = model_.config.specs[layer].convolution().channels;
  const RowsView b = inputs, c = inputs.from_column(channels), x = inputs.from_column(2 * channels);
  team_.run(divide_up(channels, Convolution::max_channels), [&](size_t block, size_t /*thread*/) {
    const size_t first = block * Convolution::max_channels, end = std::min(channels, first + Convolution::max_channels);
    const auto multiply = [&](RowsView left, RowsView right, RowsView products) {
      for (size_t token = 0; token < states_.tokens(); ++token) {
        const float *one = left[token], *other = right[token];
        float* product = products[token];
#pragma omp simd
        for (size_t i = first; i < end; ++i) product[i] = one[i] * other[i];
      }
    };
    multiply(b, x, x);
    states_.convolve(layer, first, end - first, x);
    multiply(c, x, out);
  });
  return states_.bytes_seen(layer);
}

}  // namespace hotrow::cpu
