#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/buffer.h"
#include "runtime/weights/dense.h"
#include "runtime/weights/packed.h"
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

TEST_CASE("both layouts give each weight a place of its own") {
  for (const RowLayout layout : {RowLayout::tiled, RowLayout::halves}) {
    for (const size_t length : {64, 128, 192, 576}) {
      std::vector<int> owners(length);
      for (size_t i = 0; i < length; ++i) ++owners.at(place_of(layout, length, i));
      CHECK(owners == std::vector(length, 1));
    }
  }
}

TEST_CASE("each code's levels are within the greatest, and swapping its nibbles negates them") {
  for (const codes::Code code : codes::all) {
    const codes::Codebook& book = codes::codebooks[code];
    for (size_t i = 0; i < codes::tables_in(codes::bits_of(code)) * size_t{256}; ++i) {
      const size_t table = i / 256, own = i / 16 % 16, before = i % 16;
      const int level = book.own[table][own] + book.before[table][before];
      CHECK(std::abs(level) <= codes::greatest_level);
      CHECK(level == -book.own[table][15 - own] - book.before[table][15 - before]);
    }
  }
}

TEST_CASE("a matrix's runs of codes follow one another, and fill its section") {
  PackedMatrix::Header header{.inputs = 300, .outputs = 150, .exact_rows = 1};
  const uint32_t rows[] = {32, 64, 32, 96, 75};
  header.set_rows(rows);
  REQUIRE(header.has_sound_runs());
  const Buffer<std::byte> section(section_size(header));
  const PackedMatrix matrix = lay_out(header, section.data());
  CHECK(section.size() - constants_size(header) == (32 * 8 + 64 * 6 + 32 * 4 + 96 * 3 + 75 * 2) * 192 / 8);
  const uint8_t* next = matrix.codes.data();
  for (const codes::Plane plane : {codes::coarse, codes::fine}) {
    for (uint32_t row = 0; row < header.runs().rows(plane); ++row) {
      const CodeRows found = matrix.rows_from(plane, row);
      const Precision precision = header.precision_at(row);
      CHECK(found.code == (plane == codes::coarse ? coarse_code(precision) : fine_code(precision)));
      CHECK(found.codes - next == 0);
      next += found.row_bytes;
    }
  }
  CHECK(next - matrix.codes.data() == std::ssize(matrix.codes));
}

TEST_CASE("runs that overlap, overflow or change code between two steps are unsound") {
  const PackedMatrix::Header unsound[] = {{.inputs = 128, .fine_rows = 96, .three_bit_rows = 64},
                                          {.inputs = 128, .three_bit_rows = 64, .two_bit_rows = UINT32_MAX - 31},
                                          {.inputs = 128, .fine_rows = 32, .two_bit_fine_rows = 64},
                                          {.inputs = 128, .fine_rows = 64, .two_bit_fine_rows = 1},
                                          {.inputs = 128, .two_bit_rows = 31}};
  for (const PackedMatrix::Header& header : unsound) CHECK(!header.has_sound_runs());
}

}  // namespace
}  // namespace hotrow::test
