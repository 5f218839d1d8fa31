#include "runtime/weights/random_weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "runtime/weights/dense.h"
#include "runtime/weights/fp8.h"
#include "runtime/weights/scalar.h"

namespace hotrow {
namespace {

// Into the top nibbles of four 16-bit words.
void scatter_scale(Half scale, std::byte* words) {
  for (size_t i = 0; i < 4; ++i) {
    const auto nibble = static_cast<std::byte>(static_cast<uint32_t>(scale) >> 4 * i);
    words[2 * i + 1] = (words[2 * i + 1] & std::byte{15}) | nibble << 4;
  }
}

// Sets the block's one or two floats, so that its weights have about this deviation and no mean.
void scale_block(WeightType type, std::byte* block, float deviation) {
  const BlockFormat format = format_of(type);
  std::vector<float> weights(format.weights);
  const auto mean_with = [&](float scale, float shift) {
    const Half halves[2] = {to_half(scale), to_half(shift)};
    if (type == WeightType::iq1_m) {
      scatter_scale(halves[0], block + format.scale_at);
    } else {
      std::memcpy(block + format.scale_at, halves, format.shifts ? 4 : 2);
    }
    to_floats(type, block, weights.size(), weights.data());
    return std::reduce(weights.begin(), weights.end()) / static_cast<float>(weights.size());
  };
  const float shift = format.shifts ? -mean_with(1, 0) / mean_with(0, 1) : 0;
  mean_with(1, shift);
  const float size =
      std::sqrt(std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.F) / format.weights);
  // Some types' levels lean to one side, so signs take turns at random.
  const float scale = deviation / size * ((block[format.low.at] & std::byte{1}) == std::byte{0} ? 1 : -1);
  mean_with(scale, scale * shift);
}

}  // namespace

std::vector<float> random_floats(size_t count, unsigned seed, float deviation) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(engine);
  return values;
}

std::vector<WeightType> all_weight_types() {
  std::vector<WeightType> types;
  types.reserve(weight_types);
  for (uint32_t type = 0; type < weight_types; ++type) types.push_back(static_cast<WeightType>(type));
  return types;
}

std::vector<std::byte> random_rows(WeightType type, size_t rows, size_t inputs, float deviation, unsigned seed) {
  std::vector<std::byte> bytes(bytes_for(type, rows * inputs));
  if (is_float(type)) {
    from_floats(type, random_floats(rows * inputs, seed, deviation), bytes.data());
    return bytes;
  }
  std::mt19937 random(seed);
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
  for (size_t block = 0; block < bytes.size(); block += format_of(type).bytes) {
    if (type == WeightType::mxfp4) {
      bytes[block] = static_cast<std::byte>(128 + std::lround(std::log2(deviation / 6)) - random() % 2);
    } else if (type == WeightType::nvfp4) {
      for (size_t group = 0; group < 4; ++group) {
        bytes[block + group] = static_cast<std::byte>(float_to_fp8(deviation / 3) + random() % 2);
      }
    } else {
      scale_block(type, &bytes[block], deviation);
    }
  }
  return bytes;
}

}  // namespace hotrow
