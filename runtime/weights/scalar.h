#pragma once

#include <cstddef>
#include <cstdint>

namespace hotrow {

enum class Scalar : uint8_t { f32, f16, bf16 };

// Bit patterns. They are distinct types so that one cannot be passed for the other.
enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

size_t size_of(Scalar type);
const char* name_of(Scalar type);

float to_float(Half value);
float to_float(BFloat value);
// Both round to nearest, ties to even.
Half to_half(float value);
BFloat to_bfloat(float value);

// `source` need not be aligned.
void to_floats(Scalar type, const std::byte* source, size_t count, float* out);

// Weights as a model's source stores them: one row for each output.
struct DenseMatrix {
  const std::byte* data = nullptr;  // [outputs, inputs]; need not be aligned
  Scalar type = Scalar::f32;
  size_t outputs = 0;
  size_t inputs = 0;
};

size_t bytes_in(const DenseMatrix& matrix);
DenseMatrix output_range(const DenseMatrix& matrix, size_t first, size_t count);
void read_weights(const DenseMatrix& matrix, size_t output, size_t first_input, size_t count, float* out);

}  // namespace hotrow
