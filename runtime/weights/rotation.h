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
};

// `length` is a multiple of 64. The mixer lives as long as the program.
Rotation rotation_for(size_t length);

// A fixed pseudo-random +1 or -1.
float rotation_sign(size_t index);

}  // namespace hotrow
