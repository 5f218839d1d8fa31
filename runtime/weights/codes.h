#pragma once

#include <cstddef>
#include <cstdint>

// The 4-bit codes of packed rows. Plain constants only: per-ISA and GPU kernels include this.
namespace hotrow::codes {

// A row has two planes. The fine one codes what the coarse one missed.
enum Plane : uint8_t { coarse, fine };

// Codes form a trellis. The 32 in each `piece` of bytes make a ring (nibble_before() in row_codec.h), in which
//
//   level = bases[plane][code] + the code before it
//
// So 4 bits reach 63 levels, for one more addition, and a search over the ring leaves 31% less error than any 16 levels
// can. The bases were annealed on Gaussian rows, and on their errors. Swapping each code c for 15 - c negates a row.
constexpr size_t piece = 16;
constexpr int8_t bases[2][16] = {{-9, 5, -23, -2, -17, 16, -4, -15, 0, -11, -31, 2, -13, 8, -20, -6},
                                 {-5, -31, -10, -2, -9, -7, -8, -6, -9, -7, -8, -6, -13, -5, 16, -10}};
constexpr int greatest_level = 31;
// What a fine level counts, in coarse ones.
constexpr float fine_scale = 0.25F;

// Makes levels unsigned, and small enough that four products with int8 fit the int16 of AVX2's maddubs.
constexpr int level_offset = 32;

// Rows are padded to a multiple of `unit` weights, and laid out in tiles of `tile`; the last may be half a tile.
constexpr size_t unit = 64;
constexpr size_t tile = 128;

}  // namespace hotrow::codes
