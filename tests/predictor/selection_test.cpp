#include "predictor/selection/selection.h"

#include <doctest/doctest.h>

#include <cmath>

#include "predictor/placement/read_counts.h"
#include "runtime/base/buffer.h"

namespace hotrow::test {

TEST_CASE("thresholds are 4 and 620 times lambda, in the matrix's unit") {
  const Thresholds thresholds = thresholds_for({.energy_unit = 2}, 0.5F);
  CHECK(thresholds.of[codes::coarse4] == doctest::Approx(2));
  CHECK(thresholds.of[codes::fine4] == doctest::Approx(std::sqrt(620)));
}

TEST_CASE("each code's price is its bits over the error that it removes") {
  const auto left = [](codes::Code code) { return codes::codebooks[code].error / (1 - codes::codebooks[code].error); };
  for (const codes::Code code : codes::all) {
    // A narrow row's coefficient is larger by what its rounding shrinks it.
    const float growth =
        std::pow((1 - codes::codebooks[codes::coarse4].error) / (1 - codes::codebooks[code].error), 2.F);
    const float removed =
        codes::plane_of(code) == codes::fine ? left(codes::coarse4) - left(code) : (1 - left(code)) / growth;
    CHECK(code_prices[code] == doctest::Approx(codes::bits_of(code) / removed).epsilon(0.02));
  }
}

TEST_CASE("an expert with a small router weight reads less, and a sink reads everything") {
  const PackedMatrix::Header header{.energy_unit = 2};
  CHECK(thresholds_for(header, 0.5F, {.weight = 0.25F}).of[codes::coarse4] == doctest::Approx(8));
  CHECK(thresholds_for(header, 0.5F, {.weight = 0.25F}).of[codes::fine4] == doctest::Approx(4 * std::sqrt(620)));
  CHECK(thresholds_for(header, 0.5F, {.weight = 0.25F, .sink = true}).of[codes::fine4] == 0);
}

TEST_CASE("a sink is one of the first four positions, or has a long residual") {
  CHECK(is_sink(3, 1, 10));
  CHECK(!is_sink(4, 10, 10));
  CHECK(is_sink(4000, 11, 10));
}

TEST_CASE("read frequencies are the share of uses that reach each threshold") {
  const PackedMatrix::Header header{.inputs = 2, .outputs = 64, .fine_rows = 2, .energy_unit = 1};
  const Buffer<std::byte> section(section_size(header));
  PackedMatrix matrix = lay_out(header, section.data());
  writable(matrix.row_input)[0] = 1;  // the rows are in reverse order
  for (BFloat& scale : writable(matrix.row_scale)) scale = to_bfloat(1);
  Model model{.layers = {Layer()}, .packing = Packing{.lambda = 0.25F}};
  LayerSpec spec{.ffns = {{.router = RouterRule{.experts = 2}}}};
  spec.complete();
  for (const ProductSpec& product : spec.products) model.layers[0].matrices.emplace_back(product.matrices, matrix);

  // The thresholds are 1 and 10.4.
  const float inputs[][2] = {{0.5F, -20}, {0, 2}, {0, 2}, {3, 2}};
  std::vector<MatrixUse> uses;
  for (const float* input : inputs) uses.push_back({input});
  ReadCounter counter(model);
  counter.observe(spec.mixer_input(), 0, uses);
  counter.observe(spec.down(), 1, std::span(uses).first(1));
  const auto frequencies = [&](const ProductSpec& product, size_t expert) {
    counter.record(product, expert, matrix);
    return std::vector<int>{matrix.coarse_frequency[0], matrix.coarse_frequency[1], matrix.fine_frequency[0],
                            matrix.fine_frequency[1], static_cast<int>(100 * matrix.header.use_frequency)};
  };
  CHECK(frequencies(spec.mixer_input(), 0) == std::vector{255, 64, 64, 0, 100});
  CHECK(frequencies(spec.down(), 1) == std::vector{255, 0, 255, 0, 25});
  CHECK(frequencies(spec.down(), 0) == std::vector{255, 255, 0, 0, 0});
}

}  // namespace hotrow::test
