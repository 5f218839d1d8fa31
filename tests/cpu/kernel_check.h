#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <random>

#include "cpu/machine/isa.h"
#include "tests/support/helpers.h"

// Kernel tests hand over heap buffers of exactly the documented size, so that AddressSanitizer sees an overrun.
namespace hotrow::test {

using Floats = std::vector<float>;

// Around every vector width, and beyond a chunk of the long sums.
constexpr size_t ragged_sizes[] = {1, 7, 8, 9, 15, 16, 17, 63, 64, 100, 257, 4099};

// Checks that `run(kernels)` gives on every vector ISA what it gives on the scalar one. Integers must be equal.
template <class Run>
void check_against_scalar(Run run, double tolerance = 0) {
  const auto expected = run(cpu::scalar_kernels);
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    if (kernels == &cpu::scalar_kernels) continue;
    INFO("ISA ", std::string(kernels->name));
    if constexpr (std::is_same_v<decltype(expected), const Floats>) {
      CHECK(relative_error(run(*kernels), expected) <= tolerance);
    } else {
      CHECK((run(*kernels) == expected));
    }
  }
}

template <class T>
std::vector<T> random_integers(size_t count, int low, int high, unsigned seed) {
  std::mt19937 engine(seed);
  std::vector<T> values(count);
  for (T& value : values) value = static_cast<T>(std::uniform_int_distribution(low, high)(engine));
  return values;
}

template <class T>
std::vector<T> rounded(const Floats& values, T (*round)(float)) {
  std::vector<T> result(values.size());
  std::transform(values.begin(), values.end(), result.begin(), round);
  return result;
}

}  // namespace hotrow::test
