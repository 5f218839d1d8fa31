#pragma once

#include <cstddef>
#include <cstdint>

// The 4-bit codes of packed rows. Plain constants only: per-ISA and GPU kernels include this.
namespace hotrow::codes {

// A row has two planes. The fine one codes what the coarse one missed.
enum Plane : uint8_t { coarse, fine };

// What each code stands for, as integers: the Lloyd-Max quantiser of a Gaussian, and that of its error, whose long
// tail comes from the weights beyond the last coarse level. A fine level counts `fine_scale` of a coarse one.
constexpr int8_t levels[2][16] = {{-55, -41, -32, -25, -19, -13, -8, -3, 3, 8, 13, 19, 25, 32, 41, 55},
                                  {-58, -32, -16, -10, -7, -5, -3, -1, 1, 3, 5, 7, 10, 16, 32, 58}};
constexpr float fine_scale = 0.375F;
// The fine levels in coarse units, for kernels that merge the two planes into one int8 weight.
constexpr int8_t merged_fine_levels[16] = {-8, -8, -6, -4, -3, -2, -1, 0, 0, 1, 2, 3, 4, 6, 8, 8};

// Every level, merged or not, is within +-63. With this added, two products with int8 fit the int16 of AVX2's maddubs.
constexpr int level_offset = 64;

// Rows are padded to a multiple of `unit` weights, and laid out in tiles of `tile`; the last may be half a tile.
constexpr size_t unit = 64;
constexpr size_t tile = 128;

}  // namespace hotrow::codes
