#include "runtime/weights/rotation.h"

#include <bit>
#include <cmath>
#include <map>
#include <mutex>
#include <numbers>
#include <vector>

#include "runtime/base/hash.h"

namespace hotrow {

Rotation rotation_for(size_t length) {
  static std::mutex mutex;
  static std::map<size_t, std::vector<float>> mixers;
  const size_t block = size_t{1} << std::countr_zero(length), blocks = length / block;
  const std::lock_guard lock(mutex);
  std::vector<float>& mixer = mixers[length];
  for (size_t i = mixer.size(); i < blocks * blocks; ++i) {
    const double angle = 2 * std::numbers::pi * static_cast<double>((i / blocks) * (i % blocks) % blocks) / blocks;
    mixer.push_back(static_cast<float>((std::cos(angle) + std::sin(angle)) / std::sqrt(length)));
  }
  return {length, block, blocks, mixer.data()};
}

float rotation_sign(size_t index) { return (hash_bytes(std::as_bytes(std::span(&index, 1))) & 1) != 0 ? -1 : 1; }

}  // namespace hotrow
