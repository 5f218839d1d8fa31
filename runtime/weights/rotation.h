#pragma once

#include <cstddef>
#include <cstdint>

namespace hotrow {

// The orthogonal map that makes packed rows Gaussian. A row is seen as [blocks, block]: each block gets a Hadamard
// transform, then the blocks are mixed by a Hartley matrix. Both are symmetric, so the map is its own inverse.
// Random signs are folded into the scales that multiply a row before it is rotated.
struct Rotation {
  size_t length = 0;
  size_t block = 0;              // the largest power of two that divides the length
  size_t blocks = 0;             // the odd factor
  const float* mixer = nullptr;  // [blocks, blocks], with the factor that normalises the whole map

  // Block b and its mirror have the same cosines and opposite sines. So mixing the sum and the difference of each such
  // pair takes a quarter of the multiplications.
  struct PairWeights {
    float of_sum;
    float of_difference;
  };
  const PairWeights* pair_mixer = nullptr;  // [pairs, pairs]
  // Inlined, so that no copy compiled for one ISA serves another.
  [[gnu::always_inline]] size_t pairs() const { return (blocks + 1) / 2; }
  [[gnu::always_inline]] size_t mirror(size_t pair) const { return pair == 0 ? 0 : blocks - pair; }
};

// `length` is a multiple of 64. The mixers live as long as the program.
Rotation rotation_for(size_t length);

// A fixed pseudo-random +1 or -1.
float rotation_sign(size_t index);

}  // namespace hotrow
