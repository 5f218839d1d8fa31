#pragma once

#include <cstddef>
#include <cstdint>

// The 4-bit codes of packed rows. Plain constants only: per-ISA and GPU kernels include this.
namespace hotrow::codes {

// What each code stands for: the Lloyd-Max quantiser of a Gaussian, on integers. A coarse level plus a fine one stays
// within +-63, so that with `level_offset` added, two products with int8 fit the int16 of AVX2's maddubs.
constexpr int8_t levels[16] = {-55, -41, -32, -25, -19, -13, -8, -3, 3, 8, 13, 19, 25, 32, 41, 55};
constexpr int level_offset = 64;

// A fine row codes what its coarse row missed, with the same levels times this.
constexpr float fine_scale = 0.125F;
// Those products as integers, for kernels that merge the two planes into one int8 weight.
constexpr int8_t merged_fine_levels[16] = {-7, -5, -4, -3, -2, -2, -1, 0, 0, 1, 2, 2, 3, 4, 5, 7};

// Rows are padded to a multiple of `unit` weights, and laid out in tiles of `tile`; the last may be half a tile.
constexpr size_t unit = 64;
constexpr size_t tile = 128;

}  // namespace hotrow::codes
