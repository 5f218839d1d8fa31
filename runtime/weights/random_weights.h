#pragma once

#include <cstddef>
#include <vector>

#include "runtime/weights/types.h"

// Numbers for checking kernels. A seed always gives the same ones.
namespace hotrow {

std::vector<WeightType> all_weight_types();

// Normally distributed, with mean 0.
std::vector<float> random_floats(size_t count, unsigned seed, float deviation = 1);
// Random blocks whose weights have a mean near zero and about this deviation.
std::vector<std::byte> random_rows(WeightType type, size_t rows, size_t inputs, float deviation, unsigned seed);

}  // namespace hotrow
