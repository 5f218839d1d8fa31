#pragma once

#include <array>

#include "runtime/weights/codes.h"

// The Viterbi search for the codes of runtime/weights/codes.h, on several rings at once.
namespace hotrow {

constexpr size_t ring_size = 2 * codes::piece;
constexpr size_t rings_at_once = 8;

template <class T>
using Rings = std::array<std::array<T, rings_at_once>, ring_size>;  // [place in the ring, ring]

// The codes whose levels are nearest to `targets`, or nearly so. The result is the same on every CPU.
Rings<int16_t> search_rings(codes::Plane plane, const Rings<float>& targets);

}  // namespace hotrow
