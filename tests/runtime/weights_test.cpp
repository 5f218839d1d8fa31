#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "runtime/weights/codes.h"
#include "runtime/weights/dense.h"
#include "runtime/weights/row_codec.h"
#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

// How many neighbouring pairs below the pattern `infinity` are not split exactly at their middle, ties to even.
template <class Bits>
size_t rounding_faults(Bits (*round)(float), Bits infinity) {
  size_t faults = 0;
  for (uint16_t bits = 0; bits + 1 < static_cast<int>(infinity); ++bits) {
    const auto low = static_cast<Bits>(bits), high = static_cast<Bits>(bits + 1);
    const auto middle = static_cast<float>((static_cast<double>(to_float(low)) + to_float(high)) / 2);
    const bool sound = round(to_float(low)) == low && round(std::nextafter(middle, 0.F)) == low &&
                       round(std::nextafter(middle, INFINITY)) == high &&
                       round(middle) == (bits % 2 == 0 ? low : high) &&
                       to_float(round(-to_float(high))) == -to_float(high);
    if (!sound) ++faults;
  }
  return faults;
}

std::vector<float> round_trip(const std::vector<float>& row, RowLayout layout, bool with_fine) {
  std::vector<uint8_t> coarse(row.size() / 2, 0xFF), fine(row.size() / 2, 0xFF);
  const float scale = to_float(encode_row(row, layout, coarse.data(), fine.data()));
  std::vector<float> decoded(row.size());
  for (size_t i = 0; i < row.size(); ++i) {
    const size_t nibble = nibble_of(layout, row.size(), i);
    const float refinement = with_fine ? codes::fine_scale * level_at(codes::fine, fine.data(), nibble) : 0;
    decoded[i] = scale * (level_at(codes::coarse, coarse.data(), nibble) + refinement);
  }
  return decoded;
}

TEST_CASE("16-bit floats round to nearest, ties to even") {
  CHECK(rounding_faults(to_half, Half{0x7C00}) == 0);
  CHECK(rounding_faults(to_bfloat, BFloat{0x7F80}) == 0);
}

TEST_CASE("16-bit floats have IEEE's values at the edges") {
  CHECK(to_float(Half{0x3C00}) == 1);
  CHECK(to_float(Half{0x0001}) == 0x1p-24F);
  CHECK(to_float(BFloat{0xC000}) == -2);
  CHECK(to_float(to_half(65519)) == 65504);
  CHECK(to_float(to_half(-65520)) == -INFINITY);
  CHECK(to_float(to_bfloat(3.4e38F)) == INFINITY);
  CHECK(std::isnan(to_float(to_half(NAN))));
  CHECK(std::isnan(to_float(to_bfloat(NAN))));
}

TEST_CASE("the types keep the numbers that packed files store") {
  std::string names;
  for (uint32_t type = 0; type < weight_types; ++type)
    names += name_of(static_cast<WeightType>(type)) + std::string(" ");
  CHECK(
      names.starts_with("F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 "
                        "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4 Q1_0 Q2_0 F8_E4M3 "));
}

TEST_CASE("encoding to a block type costs what its step implies, and keeps a block of zeros") {
  std::vector<float> values = random_floats(8192, 1), decoded(values.size());
  std::fill_n(values.begin(), 32, 0.F);
  for (const auto& [type, steps] : {std::pair(WeightType::q4_0, 8), {WeightType::q5_0, 16}, {WeightType::q8_0, 127}}) {
    std::vector<std::byte> blocks(bytes_for(type, values.size()), std::byte{0xFF});
    from_floats(type, values, blocks.data());
    to_floats(type, blocks.data(), values.size(), decoded.data());
    constexpr double largest_of_32 = 2.38;  // the RMS of the largest of 32 Gaussians
    CHECK(std::fabs(relative_error(decoded, values) / (largest_of_32 / steps / std::sqrt(12.0)) - 1) < 0.05);
    CHECK(std::count(decoded.begin(), decoded.begin() + 32, 0.F) == 32);
  }
}

TEST_CASE("both layouts give each weight a nibble of its own") {
  for (const RowLayout layout : {RowLayout::tiled, RowLayout::halves}) {
    for (const size_t length : {64, 128, 192, 576}) {
      std::vector<int> owners(length);
      for (size_t i = 0; i < length; ++i) ++owners.at(nibble_of(layout, length, i));
      CHECK(owners == std::vector(length, 1));
    }
  }
}

TEST_CASE(
    "a Gaussian row has 30% less than the Lloyd-Max error of 0.0095 and no bias, and the fine plane removes most of "
    "the rest") {
  for (const RowLayout layout : {RowLayout::tiled, RowLayout::halves}) {
    for (const float size : {1e-6F, 1.F, 1e4F}) {
      const std::vector<float> row = random_floats(64 * 1025, 1, size), coarse = round_trip(row, layout, false);
      CHECK(std::pow(relative_error(coarse, row), 2) < 0.0067);
      CHECK(std::pow(relative_error(round_trip(row, layout, true), row), 2) < 0.00012);
      const double gain = std::inner_product(row.begin(), row.end(), coarse.begin(), 0.0) /
                          std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
      CHECK(std::fabs(gain - 1) < 0.002);
    }
  }
}

TEST_CASE("the errors of a row have no mean, which rotating back would pile on one output") {
  const std::vector<float> row = random_floats(size_t{1} << 20, 2);
  for (const bool with_fine : {false, true}) {
    const std::vector<float> decoded = round_trip(row, RowLayout::tiled, with_fine);
    const double mean =
        std::inner_product(row.begin(), row.end(), decoded.begin(), 0.0, std::plus<>(), std::minus<>()) /
        static_cast<double>(row.size());
    CHECK(std::fabs(mean) < 0.01 * relative_error(decoded, row));
  }
}

TEST_CASE("the nibbles of a piece make one ring") {
  std::set<size_t> seen;
  for (size_t nibble = 2 * codes::piece; seen.insert(nibble).second;) nibble = nibble_before(nibble);
  CHECK(seen.size() == 2 * codes::piece);
  CHECK(*seen.rbegin() == 4 * codes::piece - 1);
}

TEST_CASE("a row of zeros stays zero") {
  const std::vector<float> zeros(64);
  CHECK(round_trip(zeros, RowLayout::tiled, true) == zeros);
}

}  // namespace
}  // namespace hotrow::test
