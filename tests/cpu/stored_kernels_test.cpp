#include <cmath>
#include <numeric>

#include "cpu/products/dense.h"
#include "cpu/products/stored.h"
#include "runtime/base/units.h"
#include "runtime/weights/codebooks.h"
#include "runtime/weights/fp8.h"
#include "tests/cpu/kernel_check.h"
#include "tests/support/stored_model.h"

namespace hotrow::test {
namespace {

using namespace cpu;

// Whole chunks, and every length of a last chunk that the type allows.
std::vector<size_t> widths_for(WeightType type) {
  if (is_float(type)) return {1, 17, 300};
  const size_t block = format_of(type).weights;
  return block == 256 ? std::vector<size_t>{256, 768}
                      : std::vector<size_t>{block, 3 * block, 256, 512 - block, 512 + 2 * block};
}

template <class Check>
void for_each_matrix(size_t rows, Check check) {
  for (const WeightType type : all_weight_types()) {
    for (const size_t width : widths_for(type)) {
      INFO(std::string(name_of(type)), " rows of ", width);
      const std::vector<std::byte> bytes = random_rows(type, rows, width, 1, 1);
      check(DenseMatrix{bytes.data(), type, rows, width});
    }
  }
}

// [tokens, outputs]
Floats product(const Kernels& kernels, const SourceMatrix& matrix, const Floats& inputs, bool exact,
               uint32_t on_gpu = 0) {
  const size_t width = matrix.parts.front().weights.inputs, tokens = inputs.size() / width;
  Floats outputs(tokens * matrix.outputs());
  std::vector<MatrixUse> uses;
  uses.reserve(tokens);
  for (size_t t = 0; t < tokens; ++t) uses.push_back({&inputs[t * width], &outputs[t * matrix.outputs()]});
  Team team(kernels, 1);
  const Matrix variant = matrix;
  const Product one{&variant, uses, {on_gpu}};
  StoredProducts(team, {width, 0, 1, tokens, 1}, exact).multiply({&one, 1});
  return outputs;
}

TEST_CASE("every type's product matches the reference, by dot products and by the GEMM") {
  for_each_matrix(7, [](const DenseMatrix& weights) {
    const SourceMatrix matrix{{{"", weights, random_floats(weights.outputs, 2)}}};
    for (const size_t tokens : {1, 2, 3, 6, 17, 70}) {
      CAPTURE(tokens);
      const Floats inputs = random_floats(tokens * weights.inputs, 3);
      check_against_scalar([&](const Kernels& kernels) { return product(kernels, matrix, inputs, false); }, 2e-4);
      const Kernels& best = choose_kernels("auto");
      CHECK(relative_error(product(best, matrix, inputs, false), product(best, matrix, inputs, true)) < 0.03);
    }
  });
}

TEST_CASE("the largest levels and inputs overflow nothing") {
  for (const WeightType type : all_weight_types()) {
    if (is_float(type) || type == WeightType::mxfp4) continue;
    for (const int fill : {0xFF, 0x80, 0x7F, 0x00}) {
      INFO(std::string(name_of(type)), " filled with ", fill);
      const BlockFormat format = format_of(type);
      std::vector<std::byte> bytes = random_rows(type, 1, 256, 1, 1);
      for (size_t weight = 0; weight < 256; ++weight) {
        for (const BitField field : {format.low, format.high}) {
          if (field.bits > 0)
            bytes[weight / format.weights * format.bytes + field.byte(weight % format.weights)] =
                static_cast<std::byte>(fill);
        }
      }
      const SourceMatrix matrix{{{"", {bytes.data(), type, 1, 256}, {1}}}};
      for (const size_t tokens : {1, 16}) {
        check_against_scalar(
            [&](const Kernels& kernels) { return product(kernels, matrix, Floats(tokens * 256, -1), false); }, 1e-3);
      }
    }
  }
}

TEST_CASE("a codebook's largest sums overflow nothing") {
  for (const WeightType type : all_weight_types()) {
    if (format_of(type).levels != Levels::codebook) continue;
    INFO(std::string(name_of(type)));
    // Enough rows to use every entry, with every sign bit clear.
    constexpr size_t rows = 512;
    std::vector<std::byte> bytes = random_rows(type, rows, 256, 1, 1);
    const PackedItems signs = codebook_format_of(type).signs;
    for (size_t row = 0; row < rows; ++row) {
      for (uint32_t i = 0; i < 32 * signs.bits; ++i) {
        const uint32_t bit = signs.bit(i / signs.bits) + i % signs.bits;
        bytes[row * format_of(type).bytes + bit / 8] &= ~(std::byte{1} << bit % 8);
      }
    }
    const SourceMatrix matrix{{{"", {bytes.data(), type, rows, 256}}}};
    for (const size_t tokens : {1, 16}) {
      check_against_scalar(
          [&](const Kernels& kernels) { return product(kernels, matrix, Floats(tokens * 256, -1), false); }, 1e-3);
    }
  }
}

TEST_CASE("a listed row's dot product and a sum of listed rows match the reference") {
  for_each_matrix(9, [](const DenseMatrix& weights) {
    const std::vector<uint32_t> list = {8, 0, 3, 4, 7, 1};
    const Floats x = random_floats(weights.inputs, 2), coefficients = random_floats(list.size(), 3);
    check_against_scalar(
        [&](const Kernels& kernels) {
          Floats dots(list.size(), NAN);
          if (is_float(weights.type)) {
            kernels.stored.dot_floats(stored_rows(weights, list), x.data(), dots.data());
            return dots;
          }
          std::vector<InputChunk> input(divide_up(x.size(), chunk_weights));
          kernels.stored.quantize_input(x.data(), x.size(), input.data());
          const InputChunk* chunks = input.data();
          float* out = dots.data();
          kernels.stored.dot_blocks(stored_rows(weights, list), &chunks, &out, 1);
          return dots;
        },
        2e-4);
    check_against_scalar(
        [&](const Kernels& kernels) {
          Floats sums = x;
          kernels.stored.add_rows(stored_rows(weights, list), coefficients.data(), sums.data());
          return sums;
        },
        1e-5);
  });
}

TEST_CASE("parts of different types follow one another, and the GPU's outputs are left alone") {
  const auto a = random_rows(WeightType::q5_k, 70, 256, 1, 1), b = random_rows(WeightType::f16, 30, 256, 1, 2);
  const SourceMatrix matrix{
      {{"", {a.data(), WeightType::q5_k, 70, 256}}, {"", {b.data(), WeightType::f16, 30, 256}, random_floats(30, 3)}}};
  for (const size_t tokens : {1, 20}) {
    const Floats inputs = random_floats(tokens * 256, 4);
    for (const uint32_t on_gpu : {33, 70, 81}) {
      Floats expected = product(scalar_kernels, matrix, inputs, true);
      for (size_t i = 0; i < expected.size(); ++i) expected[i] *= static_cast<float>(i % 100 >= on_gpu);
      CHECK(relative_error(product(choose_kernels("auto"), matrix, inputs, false, on_gpu), expected) < 0.01);
    }
  }
}

TEST_CASE("every FP8 weight has its value in the vector kernels, NaN too") {
  for (int bits = 0; bits < 256; ++bits) {
    CAPTURE(bits);
    const auto weight = static_cast<std::byte>(bits);
    const SourceMatrix matrix{{{"", {&weight, WeightType::f8_e4m3, 1, 1}}}};
    for (const Kernels* kernels : supported_kernels()) {
      const float actual = product(*kernels, matrix, {1}, false).front();
      CHECK((bits % 128 == 127 ? std::isnan(actual) : actual == fp8_to_float(bits)));
    }
  }
}

TEST_CASE("a NaN input is not rounded away") {
  const auto bytes = random_rows(WeightType::q4_0, 1, 64, 1, 1);
  for (const Kernels* kernels : supported_kernels()) {
    for (const size_t at : {0, 13, 63}) {
      Floats x = random_floats(64, 2);
      x[at] = NAN;
      CHECK(std::isnan(product(*kernels, {{{"", {bytes.data(), WeightType::q4_0, 1, 64}}}}, x, false).front()));
    }
  }
}

}  // namespace
}  // namespace hotrow::test
