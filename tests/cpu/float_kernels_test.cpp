#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>

#include "runtime/base/units.h"
#include "tests/cpu/kernel_check.h"

namespace hotrow::test {
namespace {

using namespace cpu;

// Odd and even numbers of Hadamard stages, with and without an odd factor.
constexpr size_t row_lengths[] = {64, 128, 192, 256, 512, 576, 640, 2048, 3072, 43 * 128};

Floats rotated(const Kernels& kernels, Floats values) {
  Floats out(values.size(), NAN);
  kernels.rotate(rotation_for(values.size()), values.data(), out.data());
  return out;
}

double dot(const Floats& a, const Floats& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

// One spare byte comes first, because safetensors data need not be aligned.
std::vector<std::byte> misaligned(const Floats& values, WeightType type) {
  std::vector<std::byte> bytes(1 + bytes_for(type, values.size()));
  from_floats(type, values, &bytes[1]);
  return bytes;
}

TEST_CASE("the rotation keeps dot products, is its own inverse, and spreads a spike") {
  for (const size_t length : row_lengths) {
    CAPTURE(length);
    const Floats a = random_floats(length, 1), b = random_floats(length, 2);
    const Floats turned = rotated(scalar_kernels, a);
    CHECK(dot(turned, turned) == doctest::Approx(dot(a, a)));
    CHECK(std::fabs(dot(turned, rotated(scalar_kernels, b)) - dot(a, b)) < 1e-3);
    CHECK(relative_error(rotated(scalar_kernels, turned), a) < 1e-6);
    Floats spike(length);
    spike.back() = 1;
    spike = rotated(scalar_kernels, spike);
    CHECK(std::ranges::all_of(spike, [&](float value) { return value * value * length < 2.001; }));
  }
}

TEST_CASE("rotate matches the reference") {
  for (const size_t length : row_lengths) {
    CAPTURE(length);
    check_against_scalar([&](const Kernels& kernels) { return rotated(kernels, random_floats(length, 1)); }, 1e-6);
  }
}

TEST_CASE("finish matches the reference, with and without exact rows") {
  for (const size_t length : {64, 192}) {
    for (const size_t rows : {0, 1, 5}) {
      INFO(rows, " exact rows of ", length);
      const Floats sums = random_floats(length, 1), offsets = random_floats(length, 2), x = random_floats(33, 3);
      const auto scales = rounded(random_floats(length, 4), to_bfloat);
      const auto exact = rounded(random_floats(rows * length, 5), to_bfloat);
      const auto inputs = random_integers<uint16_t>(rows, 0, 32, 6);
      const Finish task{sums.data(), scales.data(), offsets.data(), exact.data(), inputs.data(), rows, length, length};
      check_against_scalar(
          [&](const Kernels& kernels) {
            Floats out(length, NAN);
            kernels.finish(task, x.data(), out.data());
            return out;
          },
          1e-6);
    }
  }
}

TEST_CASE("add_product matches the reference, transposed or not") {
  constexpr size_t k = 5;
  for (const size_t m : {1, 6, 13}) {
    for (const size_t n : {1, 17, 64, 150}) {
      for (const bool transposed : {false, true}) {
        INFO(m, " by ", n, ", transposed ", transposed);
        const Floats left = random_floats(m * k, 1), right = random_floats(k * n, 2);
        check_against_scalar(
            [&](const Kernels& kernels) {
              Floats sums = random_floats(m * (n + 1), 3);
              kernels.add_product(
                  {left.data(), transposed ? 1 : k, transposed ? m : 1, right.data(), n, sums.data(), n + 1, m, n, k});
              return sums;
            },
            1e-6);
      }
    }
  }
}

TEST_CASE("multiply_dense matches the reference for every type, on unaligned weights") {
  constexpr size_t first_output = 3;
  for (const WeightType type : {WeightType::f32, WeightType::f16, WeightType::bf16}) {
    for (const size_t inputs : {1, 15, 16, 300}) {
      for (const size_t outputs : {1, 4, 7}) {
        const auto weights = misaligned(random_floats(outputs * inputs, 1), type);
        for (size_t count = 1; count <= 8; ++count) {
          INFO(std::string(name_of(type)), " [", outputs, ", ", inputs, "], ", count, " uses");
          const Floats x = random_floats(count * inputs, 2);
          check_against_scalar(
              [&](const Kernels& kernels) {
                Floats y(count * (first_output + outputs), 1);
                std::vector<MatrixUse> uses(count);
                for (size_t u = 0; u < count; ++u) uses[u] = {&x[u * inputs], &y[u * (first_output + outputs)]};
                kernels.multiply_dense({&weights[1], type, outputs, inputs}, uses.data(), count, first_output);
                return y;
              },
              1e-5);
        }
      }
    }
  }
}

TEST_CASE("rope, add_scaled, normalize and activate match the reference") {
  for (const size_t count : ragged_sizes) {
    CAPTURE(count);
    const Floats a = random_floats(count, 1), b = random_floats(count, 2);
    check_against_scalar(
        [&](const Kernels& kernels) {
          Floats head = random_floats(2 * count, 3);
          kernels.rope(head.data(), a.data(), b.data(), count);
          return head;
        },
        1e-6);
    check_against_scalar(
        [&](const Kernels& kernels) {
          Floats sum = a;
          kernels.add_scaled(sum.data(), b.data(), -0.3F, count);
          return sum;
        },
        1e-6);
    for (const float size : {0.F, 1e-3F, 1.F, 1e4F}) {
      CAPTURE(size);
      const Floats x = size == 0 ? Floats(count) : random_floats(count, 4, size);
      for (const float* bias : {static_cast<const float*>(nullptr), a.data()}) {
        check_against_scalar(
            [&](const Kernels& kernels) {
              Floats out(count, NAN);
              const float norm = kernels.normalize(x.data(), {b.data(), bias, count, 1e-5F}, out.data());
              CHECK(norm == doctest::Approx(std::sqrt(dot(x, x))).scale(1e-9));
              return out;
            },
            1e-5);
      }
      using enum Activation;
      for (const Activation activation : {silu, relu, gelu_tanh, gelu_erf, relu_both, clamped_swish, relu_squared}) {
        check_against_scalar(
            [&](const Kernels& kernels) {
              Floats gate = x;
              gate.front() = std::fabs(gate.front());  // an all-zero result would have no relative error
              kernels.activate({activation, count % 2 == 0, 1.7F, 1}, gate.data(), b.data(), count);
              return gate;
            },
            2e-6);
      }
    }
  }
}

TEST_CASE("to_halves rounds as the reference does, from subnormals to overflow") {
  for (const size_t count : ragged_sizes) {
    for (const float size : {1e-7F, 1e-4F, 1.F, 6e4F}) {
      INFO(count, " values of about ", size);
      const Floats values = random_floats(count, 1, size);
      check_against_scalar([&](const Kernels& kernels) {
        std::vector<Half> out(round_up(count, 16));
        kernels.to_halves(values.data(), count, out.data());
        return out;
      });
    }
  }
}

TEST_CASE("log_total and divergence match the reference, far from zero too") {
  for (const size_t count : ragged_sizes) {
    for (const float shift : {0.F, -200.F, 200.F}) {
      INFO(count, " logits around ", shift);
      Floats p = random_floats(count, 1, 3);
      for (float& logit : p) logit += shift;
      const Floats q = random_floats(count, 2, 3);
      const float p_total = scalar_kernels.log_total(p.data(), count),
                  q_total = scalar_kernels.log_total(q.data(), count);
      check_against_scalar([&](const Kernels& kernels) { return Floats{kernels.log_total(p.data(), count)}; }, 1e-6);
      check_against_scalar(
          [&](const Kernels& kernels) {
            return Floats{kernels.divergence(p.data(), p_total, q.data(), q_total, count)};
          },
          1e-5);
    }
  }
}

TEST_CASE("the divergence of two coins is the textbook one") {
  const float p[] = {5, 5}, q[] = {std::log(9.F), 0};
  const float p_total = scalar_kernels.log_total(p, 2), q_total = scalar_kernels.log_total(q, 2);
  CHECK(q_total == doctest::Approx(std::log(10)));
  CHECK(scalar_kernels.divergence(p, p_total, q, q_total, 2) ==
        doctest::Approx(0.5 * std::log(0.5 / 0.9) + 0.5 * std::log(0.5 / 0.1)));
}

TEST_CASE("a sigmoid gate matches the reference") {
  for (const size_t size : ragged_sizes) {
    const auto run = [&](const Kernels& kernels) {
      Floats values = random_floats(size, 1);
      kernels.gate(values.data(), random_floats(size, 2, 5).data(), size);
      return values;
    };
    check_against_scalar(run, 1e-6);
  }
}

TEST_CASE("the delta rule matches the reference, and carries its state from call to call") {
  constexpr size_t tokens = 9, key_size = 21;
  for (const size_t value_size : {1, 17, 64, 100, 128}) {
    CAPTURE(value_size);
    const size_t stride = 2 + 2 * key_size + value_size;
    Floats inputs = random_floats(tokens * stride, 1, 0.2F);
    for (size_t token = 0; token < tokens; ++token) inputs[token * stride + 1] += 0.7F;
    const auto run = [&](const Kernels& kernels, size_t at_once) {
      Floats state(key_size * round_up(value_size, 64)), out(tokens * value_size);
      for (size_t token = 0; token < tokens; token += at_once) {
        const float* first = &inputs[token * stride];
        kernels.delta_rule({.state = state.data(),
                            .key_size = key_size,
                            .value_size = value_size,
                            .tokens = at_once,
                            .query = first + 2,
                            .key = first + 2 + key_size,
                            .value = first + 2 + 2 * key_size,
                            .beta = first,
                            .decay = first + 1,
                            .stride = stride,
                            .out = &out[token * value_size],
                            .out_stride = value_size});
      }
      return out;
    };
    check_against_scalar([&](const Kernels& kernels) { return run(kernels, tokens); }, 1e-5);
    for (const Kernels* kernels : supported_kernels()) CHECK(run(*kernels, 1) == run(*kernels, tokens));
  }
}

TEST_CASE("Mamba's scan matches the reference, and gives the same bits wherever its tokens are cut") {
  constexpr size_t tokens = 15, state_size = 21;
  for (const size_t head_size : {1, 17, 64, 100}) {
    CAPTURE(head_size);
    const size_t stride = head_size + 2 * state_size;
    const Floats inputs = random_floats(tokens * stride, 1), time_steps = random_floats(tokens, 2);
    Floats decays = random_floats(tokens, 3, 0.1F);
    for (float& decay : decays) decay += 0.7F;
    const auto run = [&](const Kernels& kernels, size_t at_once) {
      Floats state(state_size * round_up(head_size, 32)), out(tokens * head_size);
      for (size_t token = 0; token < tokens; token += at_once) {
        const float* first = &inputs[token * stride];
        kernels.scan_state({.state = state.data(),
                            .state_size = state_size,
                            .head_size = head_size,
                            .tokens = at_once,
                            .x = first,
                            .b = first + head_size,
                            .c = first + head_size + state_size,
                            .stride = stride,
                            .time_steps = &time_steps[token],
                            .decays = &decays[token],
                            .skip = 0.6F,
                            .out = &out[token * head_size],
                            .out_stride = head_size});
      }
      return out;
    };
    check_against_scalar([&](const Kernels& kernels) { return run(kernels, tokens); }, 1e-5);
    for (const Kernels* kernels : supported_kernels()) CHECK(run(*kernels, 1) == run(*kernels, tokens));
  }
}

TEST_CASE("a sparse tile adds each use's rows, and nothing past its columns") {
  const Floats weights = random_floats(SparseTile::max_rows * SparseTile::stride, 1),
               coefficients = random_floats(7, 2);
  const uint32_t starts[] = {0, 3, 3, 7};
  const uint8_t rows[] = {0, 17, 63, 5, 6, 17, 40};
  for (const size_t columns : {1, 75, 128, 256}) {
    CAPTURE(columns);
    const auto run = [&](const Kernels& kernels) {
      constexpr size_t stride = 300;
      Floats sums = random_floats(3 * stride, 3);
      float* const uses[] = {&sums[0], &sums[stride], &sums[2 * stride]};
      kernels.add_sparse_tile({weights.data(), columns, 3, starts, rows, coefficients.data(), uses, 9});
      return sums;
    };
    check_against_scalar(run, 1e-6);
  }
}

TEST_CASE("a convolution matches the reference, and carries its history from call to call") {
  constexpr size_t tokens = 6, channels = 37, stride = 40;
  for (const size_t taps : {1, 2, 4, 16}) {
    CAPTURE(taps);
    const Floats weights = random_floats(taps * stride, 1), bias = random_floats(channels, 2);
    const auto run = [&](const Kernels& kernels, size_t at_once) {
      Floats history = random_floats(taps * channels, 3), values = random_floats(tokens * stride, 4);
      for (size_t token = 0; token < tokens; token += at_once) {
        kernels.convolve({.weights = weights.data(),
                          .weight_stride = stride,
                          .bias = taps == 2 ? nullptr : bias.data(),
                          .taps = taps,
                          .channels = channels,
                          .history = history.data(),
                          .values = &values[token * stride],
                          .stride = stride,
                          .tokens = at_once});
      }
      return values;
    };
    check_against_scalar([&](const Kernels& kernels) { return run(kernels, tokens); }, 1e-5);
    for (const Kernels* kernels : supported_kernels()) CHECK(run(*kernels, 2) == run(*kernels, tokens));
  }
}

}  // namespace
}  // namespace hotrow::test
