#include <cmath>
#include <cstring>
#include <memory>

#include "runtime/base/units.h"
#include "runtime/weights/row_codec.h"
#include "tests/cpu/kernel_check.h"

namespace hotrow::test {
namespace {

using namespace cpu;

std::vector<uint8_t> random_codes(size_t bytes, unsigned seed) { return random_integers<uint8_t>(bytes, 0, 255, seed); }

// The batched product of one tile: sums[token, codes::tile] from coefficients[token, rows].
Floats tile_product(const Kernels& kernels, CodeRows plane, const CodeRows* fine, TileShape shape,
                    const Floats& coefficients, float start) {
  std::vector<CoefficientBlock> blocks(token_step);
  for (size_t t = 0; t < token_step; ++t) {
    kernels.quantize_block(&coefficients[t * shape.rows], shape.rows, {0, 1}, fine != nullptr, blocks[t]);
  }
  const auto tile = std::make_unique<WeightTile>();
  std::fill_n(reinterpret_cast<uint8_t*>(tile.get()), sizeof(WeightTile), 127);  // left by an earlier block
  kernels.unpack_tile(plane, fine, shape, *tile);
  Floats sums(token_step * codes::tile, start);
  kernels.multiply_tile(*tile, shape, blocks.data(), sums.data());
  return sums;
}

// Random rows of every code, and a list of some.
struct ListedRows {
  static constexpr size_t stored_rows = 50;
  using Passes = std::array<size_t, codes::count>;

  ListedRows(size_t outputs, const Passes& passes, size_t uses) {
    for (const codes::Code code : codes::all) {
      const size_t row_bytes = outputs * codes::bits_of(code) / 8;
      planes[code] = random_codes(stored_rows * row_bytes, 1 + code);
      runs.of[code] = {planes[code].data(), row_bytes, code};
      list.count += passes[code] * pass_rows;
      list.ends[code] = list.count;
    }
    rows = random_integers<uint32_t>(list.count, 0, stored_rows - 1, 2);
    coefficients = random_floats(uses * list.count, 3);
    if (list.count > 0) rows.back() = stored_rows - 1;
    if (list.count > group_rows) std::fill_n(coefficients.begin(), group_rows, 0.F);  // a group with no scale
    list.rows = rows.data();
    list.coefficients = coefficients.data();
  }

  Floats sum(const Kernels& kernels, size_t outputs) const {
    Floats sums(outputs, NAN);
    std::vector<int32_t> scratch(outputs, 7);
    kernels.sum_rows(runs, list, outputs, sums.data(), scratch.data());
    return sums;
  }

  std::array<std::vector<uint8_t>, codes::count> planes;
  std::vector<uint32_t> rows;
  Floats coefficients;
  CodeRuns runs{};
  RowList list{};
};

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
        RowList list{rows.data(), kept.data(), earlier};
        kernels.select_rows(values.data(), count, {threshold, 0.375F}, 70000, list);
        rows.resize(list.count);
        kept.resize(list.count);
        return std::pair(rows, kept);
      });
    }
  }
}

TEST_CASE("sum_rows matches the reference for any mix of codes, on whole and half tiles") {
  const ListedRows::Passes mixes[] = {{}, {1}, {0, 2}, {0, 0, 3}, {0, 0, 0, 1}, {0, 0, 0, 0, 1}, {21, 5, 3, 1, 2}};
  for (const size_t outputs : {64, 128, 192, 576}) {
    for (const ListedRows::Passes& passes : mixes) {
      INFO(outputs, " outputs, mix ", &passes - mixes);
      const ListedRows listed(outputs, passes, 1);
      check_against_scalar([&](const Kernels& kernels) { return listed.sum(kernels, outputs); }, 1e-6);
    }
  }
}

TEST_CASE("the reference's sum is that of each listed row's levels, but for the rounding of its coefficients") {
  constexpr size_t outputs = 192;
  const ListedRows listed(outputs, {11, 3, 3, 1, 2}, 1);
  Floats expected(outputs);
  size_t entry = 0;
  for (const CodeRows& run : listed.runs.of) {
    for (; entry < listed.list.ends[run.code]; ++entry) {
      const uint8_t* row = run.codes + listed.rows[entry] * run.row_bytes;
      for (size_t n = 0; n < outputs; ++n)
        expected[n] += listed.coefficients[entry] * level_at(run.code, row, place_of(RowLayout::tiled, outputs, n));
    }
  }
  CHECK(relative_error(listed.sum(scalar_kernels, outputs), expected) < 0.01);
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
        SharedRowList shared{{rows.data(), kept.data(), earlier}, uses, stride};
        const size_t passed = kernels.select_shared_rows(values.data(), count, filters.data(), 70000, shared);
        rows.resize(shared.list.count);
        for (size_t i = 0; i < kept.size(); ++i) kept[i] = i % stride < rows.size() ? kept[i] : 0;
        return std::tuple(passed, rows, kept);
      });
    }
  }
}

TEST_CASE("sum_shared_rows matches the reference for any number of uses, and each use is close to its own sum") {
  const ListedRows::Passes mixes[] = {{}, {0, 0, 0, 2}, {13, 5, 3, 1, 6}};
  for (size_t uses = 1; uses <= max_shared_uses; ++uses) {
    const size_t outputs = uses % 3 == 0 ? 64 : 192, sum_stride = outputs + 16;
    for (const ListedRows::Passes& passes : mixes) {
      INFO(uses, " uses, mix ", &passes - mixes);
      ListedRows listed(outputs, passes, uses);
      const auto sum = [&](const Kernels& kernels) {
        Floats sums((uses - 1) * sum_stride + outputs, 5);
        kernels.sum_shared_rows(listed.runs, {listed.list, uses, listed.list.count}, outputs, sums.data(), sum_stride);
        return sums;
      };
      check_against_scalar(sum, 1e-6);
      const Floats sums = sum(scalar_kernels);
      listed.list.coefficients += (uses - 1) * listed.list.count;
      CHECK(relative_error(std::span(sums).last(outputs), listed.sum(scalar_kernels, outputs)) < 0.02);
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
        const size_t passed = kernels.quantize_block(values.data(), count, {threshold, 0.375F}, count % 2 == 0, *block);
        return std::tuple(passed, block->scale, block->offset, std::to_array(block->values));
      });
    }
  }
}

TEST_CASE("unpack_tile and multiply_tile match the reference for each code, and for both planes merged") {
  for (const size_t rows : {1, 3, 4, 17, 127, 128}) {
    for (const size_t outputs : {64, 128}) {
      const Floats coefficients = random_floats(token_step * rows, 3);
      std::vector<std::vector<uint8_t>> planes;
      const auto plane_of = [&](codes::Code code) {
        const size_t bytes = outputs * codes::bits_of(code) / 8, row_bytes = bytes + 32;
        return CodeRows{planes.emplace_back(random_codes((rows - 1) * row_bytes + bytes, 1 + code)).data(), row_bytes,
                        code};
      };
      const auto check_tile = [&](CodeRows plane, const CodeRows* fine) {
        check_against_scalar([&](const Kernels& kernels) {
          const auto tile = std::make_unique<WeightTile>();
          kernels.unpack_tile(plane, fine, {rows, outputs}, *tile);
          std::vector<uint8_t> levels;
          levels.reserve(rows * outputs);
          for (size_t i = 0; i < rows * outputs; ++i) {
            levels.push_back(tile->values[i / outputs / 4][i % outputs][i / outputs % 4]);
          }
          return levels;
        });
        check_against_scalar(
            [&](const Kernels& kernels) {
              return tile_product(kernels, plane, fine, {rows, outputs}, coefficients, 5);
            },
            1e-6);
      };
      for (const codes::Code code : codes::all) {
        INFO(rows, " rows, ", outputs, " outputs, code ", code);
        const CodeRows plane = plane_of(code);
        check_tile(plane, nullptr);
        if (codes::plane_of(code) == codes::fine) check_tile(plane_of(codes::coarse4), &plane);
      }
    }
  }
}

TEST_CASE("dot_rows matches the reference") {
  constexpr size_t stored_rows = 9;
  for (const size_t length : {64, 128, 192, 576, 8256}) {
    const auto x = random_integers<int8_t>(length, -127, 127, 2);
    for (const codes::Code code : {codes::coarse4, codes::fine4, codes::fine2}) {
      const size_t row_bytes = length * codes::bits_of(code) / 8;
      const auto plane = random_codes(stored_rows * row_bytes, 1);
      for (const size_t count : {0, 1, 21}) {
        INFO(count, " rows of ", length, ", code ", code);
        auto rows = random_integers<uint32_t>(count, 0, stored_rows - 1, 3);
        if (count > 0) rows.back() = stored_rows - 1;
        check_against_scalar([&](const Kernels& kernels) {
          std::vector<int32_t> dots(count, 7);
          kernels.dot_rows({plane.data(), row_bytes, code}, rows.data(), count, x.data(), dots.data());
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
    const CodeRows coarse{plane.data(), row_bytes, codes::coarse4}, fine{plane.data(), row_bytes, codes::fine4};
    REQUIRE(std::max(std::abs(level_at(coarse.code, plane.data(), 0)),
                     std::abs(level_at(fine.code, plane.data(), 0))) == codes::greatest_level);
    for (const int coefficient : {127, -127}) {
      INFO("codes ", int{byte}, ", coefficient ", coefficient);
      ListedRows listed(length, {16, 0, 0, 16}, 1);
      listed.runs.of[coarse.code] = coarse;
      listed.runs.of[fine.code] = fine;
      std::ranges::fill(listed.coefficients, static_cast<float>(coefficient));
      check_against_scalar([&](const Kernels& kernels) { return listed.sum(kernels, length); });
      const Floats coefficients(token_step * block_rows, static_cast<float>(coefficient));
      check_against_scalar([&](const Kernels& kernels) {
        return tile_product(kernels, coarse, &fine, {block_rows, length}, coefficients, 0);
      });
      check_against_scalar([&](const Kernels& kernels) {
        const std::vector<int8_t> x(length, static_cast<int8_t>(coefficient));
        int32_t dot = 0;
        kernels.dot_rows(fine, listed.rows.data(), 1, x.data(), &dot);
        return dot;
      });
    }
  }
}

TEST_CASE("a tile's sums are exact on either side of each size at which runs of 16 bits must be shorter") {
  constexpr size_t length = codes::tile, row_bytes = length / 2;
  for (const uint8_t byte : {0xF5, 0x0A, 0xFE, 0x01}) {
    const std::vector<uint8_t> plane(block_rows * row_bytes, byte);
    const CodeRows coarse{plane.data(), row_bytes, codes::coarse4}, fine{plane.data(), row_bytes, codes::fine4};
    for (const float size : {26.F, 27.F, 32.F, 34.F, 56.F, 57.F, 62.F, 63.F, 65.F, 70.F, 127.F}) {
      INFO("codes ", int{byte}, ", coefficients of ", size);
      Floats coefficients(token_step * block_rows, 1);
      std::fill_n(&coefficients[2 * block_rows], block_rows, size);
      for (size_t token = 0; token < token_step; ++token) coefficients[token * block_rows] = 127;
      for (const CodeRows* merged : {&fine, static_cast<const CodeRows*>(nullptr)}) {
        check_against_scalar([&](const Kernels& kernels) {
          return tile_product(kernels, coarse, merged, {block_rows, length}, coefficients, 0);
        });
      }
    }
  }
}

TEST_CASE("search_rings finds the reference's nibbles, also for targets beyond every level") {
  for (const codes::Code code : codes::all) {
    for (const int reach : {6, 20, 46}) {
      INFO("code ", code, ", targets up to ", reach);
      constexpr size_t size = codes::ring * rings_at_once;
      const auto given = random_integers<int16_t>(size, -reach * steps_per_level, reach * steps_per_level, 1);
      check_against_scalar([&](const Kernels& kernels) {
        Rings targets{}, nibbles{};
        std::memcpy(targets.at, given.data(), sizeof targets.at);
        kernels.search_rings(code, targets, nibbles);
        std::vector<int16_t> both(2 * size);
        std::memcpy(both.data(), targets.at, sizeof targets.at);
        std::memcpy(&both[size], nibbles.at, sizeof nibbles.at);
        return both;
      });
    }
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
