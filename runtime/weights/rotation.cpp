#include "runtime/weights/rotation.h"

#include <bit>
#include <cmath>
#include <map>
#include <mutex>
#include <numbers>
#include <vector>

#include "runtime/base/hash.h"

namespace hotrow {
namespace {

struct Mixers {
  explicit Mixers(const Rotation& shape) {
    const size_t blocks = shape.blocks;
    const auto angle = [&](size_t to, size_t from) {
      return 2 * std::numbers::pi * static_cast<double>(to * from % blocks) / static_cast<double>(blocks);
    };
    const auto normalised = [&](double weight) { return static_cast<float>(weight / std::sqrt(shape.length)); };
    for (size_t to = 0; to < blocks; ++to) {
      for (size_t from = 0; from < blocks; ++from) {
        const double cosine = std::cos(angle(to, from)), sine = std::sin(angle(to, from));
        of_blocks.push_back(normalised(cosine + sine));
        if (std::max(to, from) >= shape.pairs()) continue;
        of_pairs.push_back({normalised(from == 0 ? cosine / 2 : cosine), normalised(sine)});  // block 0 mirrors itself
      }
    }
  }

  std::vector<float> of_blocks;
  std::vector<Rotation::PairWeights> of_pairs;
};

}  // namespace

Rotation rotation_for(size_t length) {
  static std::mutex mutex;
  static std::map<size_t, Mixers> known;
  const size_t block = size_t{1} << std::countr_zero(length);
  Rotation rotation{length, block, length / block};
  const std::lock_guard lock(mutex);
  const Mixers& mixers = known.try_emplace(length, rotation).first->second;
  rotation.mixer = mixers.of_blocks.data();
  rotation.pair_mixer = mixers.of_pairs.data();
  return rotation;
}

float rotation_sign(size_t index) { return (hash_bytes(std::as_bytes(std::span(&index, 1))) & 1) != 0 ? -1 : 1; }

}  // namespace hotrow
