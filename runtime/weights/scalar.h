#pragma once

#include <cstddef>
#include <cstdint>

namespace hotrow {

// Bit patterns. They are distinct types so that one cannot be passed for the other.
enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
enum class Fp8 : uint8_t {};  // E4M3; see fp8.h

float to_float(Half value);
float to_float(BFloat value);
// Both round to nearest, ties to even.
Half to_half(float value);
BFloat to_bfloat(float value);

}  // namespace hotrow
