#include "runtime/weights/scalar.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace hotrow {
namespace {

template <class Bits>
void widen(const std::byte* source, size_t count, float* out) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    Bits bits{};
    std::memcpy(&bits, source + i * sizeof bits, sizeof bits);
    out[i] = to_float(bits);
  }
}

// Drops the low `count` bits, rounding to nearest and ties to even.
uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

}  // namespace

size_t size_of(Scalar type) { return type == Scalar::f32 ? 4 : 2; }

const char* name_of(Scalar type) {
  if (type == Scalar::f32) return "F32";
  return type == Scalar::f16 ? "F16" : "BF16";
}

float to_float(BFloat value) { return std::bit_cast<float>(static_cast<uint32_t>(value) << 16); }

float to_float(Half value) {
  const auto bits = static_cast<uint32_t>(value);
  const uint32_t shifted = (bits & 0x7FFF) << 13;
  // The product moves the exponent's bias from 15 to 127, and normalises subnormals.
  const float size =
      (bits & 0x7C00) == 0x7C00 ? std::bit_cast<float>(shifted | 0x7F800000) : std::bit_cast<float>(shifted) * 0x1p112F;
  return (bits & 0x8000) != 0 ? -size : size;
}

BFloat to_bfloat(float value) {
  return static_cast<BFloat>(std::isnan(value) ? 0x7FC0 : round_off(std::bit_cast<uint32_t>(value), 16));
}

Half to_half(float value) {
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::fabs(value);
  if (std::isnan(value)) return static_cast<Half>(0x7E00);
  if (size >= 65520) return static_cast<Half>(sign | 0x7C00);
  if (size < 0x1p-14F) return static_cast<Half>(sign | static_cast<uint32_t>(std::lrint(size * 0x1p24F)));
  return static_cast<Half>(sign | round_off(std::bit_cast<uint32_t>(size * 0x1p-112F), 13));
}

void to_floats(Scalar type, const std::byte* source, size_t count, float* out) {
  if (type == Scalar::f32) std::memcpy(out, source, count * sizeof(float));
  if (type == Scalar::f16) widen<Half>(source, count, out);
  if (type == Scalar::bf16) widen<BFloat>(source, count, out);
}

size_t bytes_in(const DenseMatrix& matrix) { return matrix.outputs * matrix.inputs * size_of(matrix.type); }

DenseMatrix output_range(const DenseMatrix& matrix, size_t first, size_t count) {
  return {matrix.data + first * matrix.inputs * size_of(matrix.type), matrix.type, count, matrix.inputs};
}

void read_weights(const DenseMatrix& matrix, size_t output, size_t first_input, size_t count, float* out) {
  to_floats(matrix.type, matrix.data + (output * matrix.inputs + first_input) * size_of(matrix.type), count, out);
}

}  // namespace hotrow
