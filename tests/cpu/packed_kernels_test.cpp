#include <cmath>
#include <memory>
#include <numeric>

#include "runtime/base/units.h"
#include "runtime/weights/row_codec.h"
#include "tests/cpu/kernel_check.h"

namespace hotrow::test {
namespace {

using namespace cpu;

std::vector<uint8_t> random_codes(size_t bytes, unsigned seed) { return random_integers<uint8_t>(bytes, 0, 255, seed); }

// The batched product of one tile: sums[token, codes::tile] from coefficients[token, rows].
Floats tile_product(const Kernels& kernels, CodeRows plane, const uint8_t* fine, TileShape shape,
                    const Floats& coefficients, float start) {
  std::vector<CoefficientBlock> blocks(token_step);
  for (size_t t = 0; t < token_step; ++t) {
    kernels.quantize_block(&coefficients[t * shape.rows], shape.rows, {0, 1}, blocks[t]);
  }
  const auto tile = std::make_unique<WeightTile>();
  std::fill_n(reinterpret_cast<uint8_t*>(tile.get()), sizeof(WeightTile), 127);  // left by an earlier block
  kernels.unpack_tile(plane, fine, shape, *tile);
  Floats sums(token_step * codes::tile, start);
  kernels.multiply_tile(*tile, shape, blocks.data(), sums.data());
  return sums;
}

TEST_CASE("coefficients match the reference") {
  for (const size_t count : ragged_sizes) {
    CAPTURE(count);
    const Floats x = random_floats(65535, 1);
    const auto inputs = random_integers<uint16_t>(count, 0, 65534, 2);
    const auto means = rounded(random_floats(count, 3), to_bfloat),
               scales = rounded(random_floats(count, 4), to_bfloat);
    check_against_scalar([&](const Kernels& kernels) {
      Floats out(count + list_slack);
      kernels.coefficients(x.data(), {inputs.data(), means.data(), scales.data(), count}, out.data());
      out.resize(count);
      return out;
    });
  }
}

TEST_CASE("select_rows appends the rows that the reference does, a tie with the threshold included") {
  for (const size_t count : ragged_sizes) {
    const Floats values = random_floats(count, 1);
    for (const float threshold : {0.F, std::fabs(values.back()), 1.F, 100.F}) {
      INFO(count, " rows, threshold ", threshold);
      check_against_scalar([&](const Kernels& kernels) {
        constexpr size_t earlier = 3;
        std::vector<uint32_t> rows(earlier + count + list_slack, 7);
        Floats kept(rows.size(), 7);
        RowList list{rows.data(), kept.data(), earlier, 0};
        kernels.select_rows(values.data(), count, {threshold, 0.375F}, 70000, list);
        rows.resize(list.count);
        kept.resize(list.count);
        return std::pair(rows, kept);
      });
    }
  }
}

TEST_CASE("sum_rows matches the reference for any mix of planes, on whole and half tiles") {
  constexpr size_t stored_rows = 50;
  for (const size_t outputs : {64, 128, 192, 576}) {
    const auto plane = random_codes(stored_rows * outputs / 2, 1);
    for (const auto& groups : {std::pair(0, 0), {1, 0}, {0, 1}, {3, 2}}) {
      const size_t coarse = groups.first * group_rows, count = coarse + groups.second * group_rows;
      INFO(outputs, " outputs, ", coarse, " of ", count, " rows coarse");
      auto rows = random_integers<uint32_t>(count, 0, stored_rows - 1, 2);
      Floats weights = random_floats(count, 3);
      if (count > 0) rows.back() = stored_rows - 1;
      if (count > group_rows) std::fill_n(weights.begin(), group_rows, 0.F);  // a group with no scale
      check_against_scalar(
          [&](const Kernels& kernels) {
            Floats sums(outputs, NAN);
            kernels.sum_rows({plane.data(), outputs / 2}, {rows.data(), weights.data(), count, coarse}, outputs,
                             sums.data());
            return sums;
          },
          1e-6);
    }
  }
}

TEST_CASE("select_shared_rows appends the union that the reference does, with zeros where a use skips a row") {
  for (const size_t count : ragged_sizes) {
    for (const size_t uses : {size_t{2}, size_t{5}, max_shared_uses}) {
      INFO(count, " rows, ", uses, " uses");
      constexpr size_t earlier = 3;
      const size_t stride = earlier + count + list_slack;
      const Floats values = random_floats((uses - 1) * stride + count, 1);
      std::vector<RowFilter> filters(uses, {1.8F, 0.375F});
      filters.back().threshold = std::fabs(values.back());
      check_against_scalar([&](const Kernels& kernels) {
        std::vector<uint32_t> rows(stride, 7);
        Floats kept(uses * stride, 7);
        SharedRowList shared{{rows.data(), kept.data(), earlier, 0}, uses, stride};
        const size_t passed = kernels.select_shared_rows(values.data(), count, filters.data(), 70000, shared);
        rows.resize(shared.list.count);
        for (size_t i = 0; i < kept.size(); ++i) kept[i] = i % stride < rows.size() ? kept[i] : 0;
        return std::tuple(passed, rows, kept);
      });
    }
  }
}

TEST_CASE("sum_shared_rows matches the reference for any number of uses, and each use is close to its own sum") {
  constexpr size_t stored_rows = 50;
  for (size_t uses = 1; uses <= max_shared_uses; ++uses) {
    const size_t outputs = uses % 3 == 0 ? 64 : 192, sum_stride = outputs + 16;
    const auto plane = random_codes(stored_rows * outputs / 2, 1);
    for (const auto& groups : {std::pair(0, 0), {0, 1}, {11, 3}}) {
      const size_t coarse = groups.first * group_rows, count = coarse + groups.second * group_rows;
      INFO(uses, " uses, ", coarse, " of ", count, " rows coarse");
      auto rows = random_integers<uint32_t>(count, 0, stored_rows - 1, 2);
      Floats weights = random_floats(uses * count, 3);
      if (count > group_rows) std::fill_n(weights.begin(), group_rows, 0.F);  // the first use skips a whole group
      const auto sum = [&](const Kernels& kernels) {
        Floats sums((uses - 1) * sum_stride + outputs, 5);
        kernels.sum_shared_rows({plane.data(), outputs / 2},
                                {{rows.data(), weights.data(), count, coarse}, uses, count}, outputs, sums.data(),
                                sum_stride);
        return sums;
      };
      check_against_scalar(sum, 1e-6);
      const Floats sums = sum(scalar_kernels);
      Floats alone(outputs);
      scalar_kernels.sum_rows({plane.data(), outputs / 2},
                              {rows.data(), weights.data() + (uses - 1) * count, count, coarse}, outputs, alone.data());
      CHECK(relative_error(std::span(sums).last(outputs), alone) < 0.02);
    }
  }
}

TEST_CASE("quantize_block matches the reference") {
  for (const size_t count : {1, 7, 16, 17, 100, 127, 128}) {
    const Floats values = random_floats(count, 1);
    for (const float threshold : {0.F, std::fabs(values.back()), 100.F}) {
      INFO(count, " rows, threshold ", threshold);
      check_against_scalar([&](const Kernels& kernels) {
        const auto block = std::make_unique<CoefficientBlock>();
        std::fill_n(block->values, block_rows, 99);
        const size_t passed = kernels.quantize_block(values.data(), count, {threshold, 0.375F}, *block);
        return std::tuple(passed, block->scale, block->offset, std::to_array(block->values));
      });
    }
  }
}

TEST_CASE("unpack_tile and multiply_tile match the reference for each plane and for both merged") {
  for (const size_t rows : {1, 3, 4, 17, 127, 128}) {
    for (const size_t outputs : {64, 128}) {
      const size_t row_bytes = outputs / 2 + 32, bytes = (rows - 1) * row_bytes + outputs / 2;
      const auto first = random_codes(bytes, 1), second = random_codes(bytes, 2);
      const Floats coefficients = random_floats(token_step * rows, 3);
      for (const int planes : {0, 1, 2}) {
        INFO(rows, " rows, ", outputs, " outputs, planes ", planes);
        const TileShape shape{rows, outputs, planes == 1 ? codes::fine : codes::coarse};
        const uint8_t* fine = planes == 2 ? second.data() : nullptr;
        check_against_scalar([&](const Kernels& kernels) {
          const auto tile = std::make_unique<WeightTile>();
          kernels.unpack_tile({first.data(), row_bytes}, fine, shape, *tile);
          std::vector<uint8_t> levels;
          for (size_t i = 0; i < rows * outputs; ++i) {
            levels.push_back(tile->values[i / outputs / 4][i % outputs][i / outputs % 4]);
          }
          return levels;
        });
        check_against_scalar(
            [&](const Kernels& kernels) {
              return tile_product(kernels, {first.data(), row_bytes}, fine, shape, coefficients, 5);
            },
            1e-6);
      }
    }
  }
}

TEST_CASE("dot_rows matches the reference") {
  constexpr size_t stored_rows = 9;
  for (const size_t length : {64, 128, 192, 576, 8256}) {
    const auto plane = random_codes(stored_rows * length / 2, 1);
    const auto x = random_integers<int8_t>(length, -127, 127, 2);
    for (const size_t count : {0, 1, 21}) {
      INFO(count, " rows of ", length);
      auto rows = random_integers<uint32_t>(count, 0, stored_rows - 1, 3);
      if (count > 0) rows.back() = stored_rows - 1;
      for (const codes::Plane which : {codes::coarse, codes::fine}) {
        check_against_scalar([&](const Kernels& kernels) {
          std::vector<int32_t> dots(count, 7);
          kernels.dot_rows({plane.data(), length / 2}, which, rows.data(), count, x.data(), dots.data());
          return dots;
        });
      }
    }
  }
}

// Each byte repeated gives its two levels in every row, so between them they reach the extremes of both planes.
TEST_CASE("the extreme levels times the extreme coefficients do not saturate") {
  constexpr size_t length = codes::tile, row_bytes = length / 2;
  for (const uint8_t byte : {0xF5, 0x0A, 0xFE, 0x01}) {
    const std::vector<uint8_t> plane(block_rows * row_bytes, byte);
    REQUIRE(std::max(std::abs(level_at(codes::coarse, plane.data(), 0)),
                     std::abs(level_at(codes::fine, plane.data(), 0))) == codes::greatest_level);
    for (const int coefficient : {127, -127}) {
      INFO("codes ", int{byte}, ", coefficient ", coefficient);
      Floats coefficients(token_step * block_rows, static_cast<float>(coefficient));
      std::vector<uint32_t> rows(2 * group_rows);
      check_against_scalar([&](const Kernels& kernels) {
        Floats sums(length);
        kernels.sum_rows({plane.data(), row_bytes}, {rows.data(), coefficients.data(), rows.size(), group_rows}, length,
                         sums.data());
        return sums;
      });
      check_against_scalar([&](const Kernels& kernels) {
        return tile_product(kernels, {plane.data(), row_bytes}, plane.data(), {block_rows, length, codes::coarse},
                            coefficients, 0);
      });
      check_against_scalar([&](const Kernels& kernels) {
        const std::vector<int8_t> x(length, static_cast<int8_t>(coefficient));
        int32_t dot = 0;
        kernels.dot_rows({plane.data(), row_bytes}, codes::fine, rows.data(), 1, x.data(), &dot);
        return dot;
      });
    }
  }
}

TEST_CASE("a merged tile is close to the rows themselves, with no bias") {
  constexpr size_t length = codes::tile, row_bytes = length / 2;
  std::vector<uint8_t> coarse(block_rows * row_bytes), fine(coarse.size());
  Floats expected, scales, merged;
  for (size_t r = 0; r < block_rows; ++r) {
    const Floats row = random_floats(length, 10 + r);
    scales.push_back(to_float(encode_row(row, RowLayout::tiled, &coarse[r * row_bytes], &fine[r * row_bytes])));
    expected.insert(expected.end(), row.begin(), row.end());
  }
  const auto tile = std::make_unique<WeightTile>();
  scalar_kernels.unpack_tile({coarse.data(), row_bytes}, fine.data(), {block_rows, length, codes::coarse}, *tile);
  for (size_t i = 0; i < expected.size(); ++i) {
    const size_t r = i / length;
    const int half_levels = tile->values[r / 4][i % length][r % 4];
    merged.push_back(scales[r] * (static_cast<float>(half_levels) / 2 - codes::level_offset));
  }
  CHECK(relative_error(merged, expected) < 0.028);
  const float bias = std::reduce(merged.begin(), merged.end()) - std::reduce(expected.begin(), expected.end());
  CHECK(std::fabs(bias) / static_cast<float>(merged.size()) < 0.001);
}

TEST_CASE("a sum of coded rows is close to the sum of the rows themselves, and closer with the fine plane") {
  constexpr size_t length = 192, count = 2 * group_rows, row_bytes = length / 2;
  std::vector<uint8_t> planes(2 * count * row_bytes);
  const Floats x = random_floats(count, 1);
  Floats expected(length), coefficients(2 * count), sums(length);
  for (size_t r = 0; r < count; ++r) {
    const Floats row = random_floats(length, 10 + r);
    const BFloat scale = encode_row(row, RowLayout::tiled, &planes[r * row_bytes], &planes[(count + r) * row_bytes]);
    coefficients[r] = x[r] * to_float(scale);
    coefficients[count + r] = coefficients[r] * codes::fine_scale;
    for (size_t n = 0; n < length; ++n) expected[n] += x[r] * row[n];
  }
  std::vector<uint32_t> rows(2 * count);
  std::iota(rows.begin(), rows.end(), 0);
  for (const auto& [read, bound] : {std::pair(count, 0.095), {2 * count, 0.015}}) {
    scalar_kernels.sum_rows({planes.data(), row_bytes}, {rows.data(), coefficients.data(), read, count}, length,
                            sums.data());
    CHECK(relative_error(sums, expected) < bound);
  }
}

TEST_CASE("sum matches the reference, wrapping") {
  for (const size_t count : {64, 192, 4096}) {
    const auto words = random_integers<uint32_t>(count, INT32_MIN, INT32_MAX, 1);
    check_against_scalar([&](const Kernels& kernels) { return kernels.sum(words.data(), count); });
  }
}

}  // namespace
}  // namespace hotrow::test
