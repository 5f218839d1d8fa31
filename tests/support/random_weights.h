#pragma once

#include <vector>

#include "runtime/weights/types.h"

namespace hotrow::test {

std::vector<WeightType> all_weight_types();
uint32_t gguf_id(WeightType type);

// Random blocks whose weights have a mean near zero and about this deviation.
std::vector<std::byte> random_rows(WeightType type, size_t rows, size_t inputs, float deviation, unsigned seed);

}  // namespace hotrow::test
