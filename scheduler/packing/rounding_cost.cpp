#include "scheduler/packing/rounding_cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "runtime/base/units.h"
#include "scheduler/packing/altered_source.h"

namespace hotrow {
namespace {

// Rounding leaves an error with a variance of a twelfth of the squared step. So does moving one weight in twelve by a
// whole step, which in a type of bit fields is a flip of the lowest bit of its code.
constexpr size_t weights_per_flip = 12;
constexpr size_t task_blocks = 1024 * weights_per_flip;

// For the types that have no steps: the RMS error of llama.cpp's rounding of Gaussian weights, over their own RMS.
float relative_error_of(WeightType type) {
  using enum WeightType;
  constexpr std::pair<WeightType, float> errors[] = {{iq1_s, 0.455F},  {iq1_m, 0.428F}, {iq2_xxs, 0.333F},
                                                     {iq2_xs, 0.290F}, {iq2_s, 0.242F}, {iq3_xxs, 0.180F},
                                                     {iq3_s, 0.133F}};
  const auto found = std::ranges::find(errors, type, &std::pair<WeightType, float>::first);
  return found == std::end(errors) ? 0 : found->second;
}

// The binary and ternary types serve models that were trained to those levels, and store them exactly.
bool rounds(WeightType type) {
  using enum WeightType;
  return !is_float(type) && type != tq1_0 && type != tq2_0 && type != q1_0 && type != q2_0;
}

// Moves each of up to 64 weights up or down by `share` of their RMS.
void add_noise(std::span<float> weights, float share, uint64_t signs) {
  const float squares = std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.F);
  const float size = share * std::sqrt(squares / weights.size());
  for (size_t i = 0; i < weights.size(); ++i) weights[i] += (signs >> i & 1) != 0 ? size : -size;
}

// Points matrices at copies with that error added, which it adds to `copies`.
class Shaker {
 public:
  Shaker(cpu::Team& team, size_t seed, std::vector<Buffer<std::byte>>& copies)
      : team_(team), seed_(seed), copies_(copies) {}

  void shake(DenseMatrix& matrix) {
    if (!rounds(matrix.type)) return;
    if (const float error = relative_error_of(matrix.type); error > 0) return shake_by_noise(matrix, error);
    const BlockFormat format =
        matrix.exponents != nullptr ? BlockFormat{32, 16, 32, {0, 4, 1}} : format_of(matrix.type);
    const size_t blocks = ((matrix.outputs - 1) * matrix.output_step + 1) * matrix.inputs / format.weights;
    std::byte* copy = copies_.emplace_back(blocks * format.bytes).data();
    team_.run(divide_up(blocks, task_blocks), [&](size_t task, size_t /*thread*/) {
      const size_t first = task * task_blocks, count = std::min(task_blocks, blocks - first);
      std::byte* out = copy + first * format.bytes;
      std::copy_n(matrix.data + first * format.bytes, count * format.bytes, out);
      std::mt19937_64 random = random_for(task);
      for (uint32_t run = 0; run + weights_per_flip <= count * format.weights; run += weights_per_flip) {
        const uint32_t weight = run + random() % weights_per_flip, within = weight % format.weights;
        out[weight / format.weights * format.bytes + format.low.byte(within)] ^= std::byte{1}
                                                                                 << format.low.shift(within);
      }
    });
    matrix.data = copy;
  }

  void shake(Layer& layer) {
    for (std::vector<Matrix>& matrices : layer.matrices) {
      for (Matrix& matrix : matrices) {
        for (SourceMatrix::Part& part : std::get<SourceMatrix>(matrix).parts) shake(part.weights);
      }
    }
  }

 private:
  std::mt19937_64 random_for(size_t task) const { return std::mt19937_64(seed_ << 48 ^ copies_.size() << 24 ^ task); }

  // The copy is in Q8_0, whose own error is small beside the noise.
  void shake_by_noise(DenseMatrix& matrix, float error) {
    constexpr size_t task_rows = 64, group = 32;
    const size_t row_bytes = bytes_for(WeightType::q8_0, matrix.inputs);
    std::byte* copy = copies_.emplace_back(matrix.outputs * row_bytes).data();
    team_.run(divide_up(matrix.outputs, task_rows), [&](size_t task, size_t /*thread*/) {
      std::mt19937_64 random = random_for(task);
      std::vector<float> weights(matrix.inputs);
      for (size_t row = task * task_rows; row < std::min(matrix.outputs, (task + 1) * task_rows); ++row) {
        read_weights(matrix, row, 0, weights.size(), weights.data());
        for (size_t i = 0; i < weights.size(); i += group) add_noise({&weights[i], group}, error, random());
        from_floats(WeightType::q8_0, weights, copy + row * row_bytes);
      }
    });
    matrix = {copy, WeightType::q8_0, matrix.outputs, matrix.inputs};
  }

  cpu::Team& team_;
  uint64_t seed_;
  std::vector<Buffer<std::byte>>& copies_;
};

}  // namespace

bool is_rounded(const Model& source) {
  const std::vector<SourceMatrix::Part> parts = source.source_matrices();
  return std::any_of(parts.begin(), parts.end(), [](const auto& part) { return !is_float(part.weights.type); });
}

double estimate_rounding_kl(cpu::Team& team, const Model& source, Passages& reference, Reporter& reporter) {
  Model shaken = source;
  std::vector<Buffer<std::byte>> tables;
  Shaker vocabulary(team, source.config.layers, tables);
  vocabulary.shake(std::get<DenseMatrix>(shaken.embedding));
  if (source.config.tied_head) {
    shaken.head = shaken.embedding;
  } else {
    vocabulary.shake(std::get<DenseMatrix>(shaken.head));
  }
  const auto shake = [&](size_t index, Layer& layer, std::vector<Buffer<std::byte>>& copies) {
    Shaker(team, index, copies).shake(layer);
  };
  return kl_of_altered(team, source, std::move(shaken), shake, reference, "estimating what rounding has cost",
                       reporter);
}

}  // namespace hotrow
