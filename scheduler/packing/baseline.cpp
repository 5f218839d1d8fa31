#include "scheduler/packing/baseline.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/units.h"
#include "scheduler/packing/altered_source.h"

namespace hotrow {
namespace {

constexpr size_t super_block = 256;

// A row that is no whole number of super-blocks takes the next larger type. llama.cpp leaves one that is no whole
// number of its blocks either in 16 bits, but that would be no budget.
WeightType baseline_type(bool favoured, size_t inputs) {
  using enum WeightType;
  if (inputs % super_block != 0) return favoured ? q8_0 : q5_0;
  return favoured ? q6_k : q4_k;
}

// The values and `down` are favoured in the first and last eighth of the layers, and in every third between.
WeightType baseline_type(const ModelConfig& config, const ProductSpec& product, size_t part) {
  constexpr size_t values_part = 2;
  const size_t first = config.layers / 8, layer = product.layer;
  const bool in_layer = layer < first || layer >= 7 * config.layers / 8 || (layer - first) % 3 == 2;
  const bool in_part = product.from == Port::neurons || (product.to == Port::mixer && part == values_part);
  return baseline_type(in_layer && in_part, product.inputs);
}

// A super-block's groups of weights side by side, so that each step below is one loop over the groups.
template <size_t Size>
class GroupRounder {
 public:
  static constexpr size_t groups = super_block / Size;
  using Each = std::array<float, groups>;

  // A weight is `step * code + start`, with a code from `low` to `high`.
  struct Grid {
    Each step{};
    Each start{};
  };

  GroupRounder(std::span<const float> values, const float* importance, float low, float high) : low_(low), high_(high) {
    float energy = 0;
    for (const float value : values) energy += value * value;
    const float floor = 2 * energy / static_cast<float>(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      values_[i % Size][i / Size] = values[i];
      costs_[i % Size][i / Size] = importance[i] * std::sqrt(floor + values[i] * values[i]);
    }
  }

  // Tries steps near the one that spans each group, and fits the best one's codes by least squares.
  Grid fit(bool with_start) const {
    Each least{}, most{};
    for (const Each& values : values_) {
      for (size_t g = 0; g < groups; ++g) {
        least[g] = std::min(least[g], values[g]);
        most[g] = std::max(most[g], values[g]);
      }
    }
    Grid best, tried;
    Each best_gain{};
    for (int turn = -5; turn <= 5; ++turn) {
      const float extra = 0.18F * static_cast<float>(turn);
      for (size_t g = 0; g < groups; ++g) {
        const float extreme = most[g] > -least[g] ? most[g] : least[g];
        tried.step[g] = with_start ? (most[g] - least[g]) / (high_ + extra) : extreme / (low_ + extra);
        tried.start[g] = with_start ? least[g] : 0;
      }
      refit(tried, with_start, best, best_gain);
    }
    return best;
  }

  void write(const Grid& grid, std::span<float> values) const {
    const Each inverse = inverses(grid);
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t g = i / Size;
      values[i] = grid.step[g] * code_of((values[i] - grid.start[g]) * inverse[g]) + grid.start[g];
    }
  }

 private:
  static Each inverses(const Grid& grid) {
    Each inverse;
    for (size_t g = 0; g < groups; ++g) inverse[g] = std::isnormal(grid.step[g]) ? 1 / grid.step[g] : 0;
    return inverse;
  }

  float code_of(float steps) const {
    const float above = steps > low_ ? steps : low_, within = above < high_ ? above : high_;
    return (within + 0x1.8p23F) - 0x1.8p23F;  // rounds
  }

  // The gain is the part of the weighted energy that a grid explains.
  void refit(const Grid& tried, bool with_start, Grid& best, Each& best_gain) const {
    const Each inverse = inverses(tried);
    Each cost{}, x{}, q{}, qq{}, qx{};  // sums of the costs, times values and codes
    for (size_t i = 0; i < Size; ++i) {
#pragma omp simd
      for (size_t g = 0; g < groups; ++g) {
        const float value = values_[i][g], code = code_of((value - tried.start[g]) * inverse[g]), weight = costs_[i][g];
        cost[g] += weight;
        x[g] += weight * value;
        q[g] += weight * code;
        qq[g] += weight * code * code;
        qx[g] += weight * code * value;
      }
    }
    for (size_t g = 0; g < groups; ++g) {
      const double spread = 1.0 * cost[g] * qq[g] - 1.0 * q[g] * q[g];
      const double start =
          with_start && spread > 0 ? std::min((1.0 * qq[g] * x[g] - 1.0 * q[g] * qx[g]) / spread, 0.0) : 0;
      const double step = qq[g] > 0 ? (qx[g] - start * q[g]) / qq[g] : 0;
      const auto gain = static_cast<float>(step * qx[g] + start * x[g]);
      if (!(gain > best_gain[g])) continue;
      best_gain[g] = gain;
      best.step[g] = static_cast<float>(step);
      best.start[g] = static_cast<float>(start);
    }
  }

  float low_, high_;
  std::array<Each, Size> values_{}, costs_{};
};

// A super-block stores its groups' steps, or starts, as multiples of one number.
void round_to_multiples(std::span<float> values, float multiples) {
  const float unit = std::fabs(std::ranges::max(values, {}, [](float value) { return std::fabs(value); })) / multiples;
  for (float& value : values) value = unit > 0 ? unit * std::nearbyint(value / unit) : 0;
}

void round_block(WeightType type, std::span<float> block, const float* importance) {
  if (type == WeightType::q6_k) {
    const GroupRounder<16> rounder(block, importance, -32, 31);
    auto grid = rounder.fit(false);
    round_to_multiples(grid.step, 127);
    return rounder.write(grid, block);
  }
  const bool is_k = type == WeightType::q4_k;
  const GroupRounder<32> rounder(block, importance, is_k ? 0 : -16, 15);
  auto grid = rounder.fit(is_k);
  if (is_k) {
    round_to_multiples(grid.step, 63);
    round_to_multiples(grid.start, 63);
  }
  rounder.write(grid, block);
}

// The copy is in Q8_0 where its rows allow, which adds under 1% to Q4_K's error.
void round_matrix(cpu::Team& team, DenseMatrix& matrix, FunctionRef<WeightType(size_t output)> type_of,
                  std::span<const float> importance, std::vector<Buffer<std::byte>>& copies) {
  constexpr size_t task_rows = 16;
  const bool in_blocks = matrix.inputs % format_of(WeightType::q8_0).weights == 0;
  DenseMatrix rounded{nullptr, in_blocks ? WeightType::q8_0 : WeightType::f16, matrix.outputs, matrix.inputs};
  std::byte* copy = copies.emplace_back(bytes_in(rounded)).data();
  const Rows rows(team.threads(), matrix.inputs);
  team.run(divide_up(matrix.outputs, task_rows), [&](size_t task, size_t thread) {
    const std::span row(rows[thread], matrix.inputs);
    for (size_t n = task * task_rows; n < std::min(matrix.outputs, (task + 1) * task_rows); ++n) {
      read_weights(matrix, n, 0, row.size(), row.data());
      round_with_importance(type_of(n), row, importance.data());
      from_floats(rounded.type, row, copy + n * rounded.row_bytes());
    }
  });
  rounded.data = copy;
  matrix = rounded;
}

uint64_t bytes_of_weights(WeightType type, uint64_t weights) {
  return weights * format_of(type).bytes / format_of(type).weights;
}

size_t part_holding(const ProductSpec& product, size_t output) {
  size_t part = 0;
  while (output >= product.parts[part]) output -= product.parts[part++];
  return part;
}

}  // namespace

void round_with_importance(WeightType type, std::span<float> row, const float* importance) {
  if (type != WeightType::q4_k && type != WeightType::q6_k && type != WeightType::q5_0) return;
  for (size_t first = 0; first < row.size(); first += super_block)
    round_block(type, row.subspan(first, std::min(super_block, row.size() - first)), importance + first);
}

uint64_t baseline_bytes(const ModelConfig& config) {
  const auto table = [&](bool is_head) {
    return bytes_of_weights(baseline_type(is_head, config.vocabulary_width),
                            config.vocabulary * config.vocabulary_width);
  };
  uint64_t bytes = table(true) + (config.tied_head ? 0 : table(false)) + config.side_weights() * 17 / 16;
  for (const LayerSpec& layer : config.specs) {
    for (const ProductSpec& product : layer.products) {
      for (size_t part = 0; part < product.parts.size(); ++part)
        bytes += product.matrices *
                 bytes_of_weights(baseline_type(config, product, part), product.parts[part] * product.inputs);
    }
  }
  return bytes;
}

double measure_baseline_kl(cpu::Team& team, const Model& source, const Survey& survey, Passages& reference,
                           Reporter& reporter) {
  const ModelConfig& config = source.config;
  Model rounded = source;
  rounded.exact = false;  // a GGUF file's inputs are rounded too
  std::vector<Buffer<std::byte>> tables;
  const auto round_table = [&](Vocabulary& table, bool is_head) {
    const WeightType type = baseline_type(is_head, config.vocabulary_width);
    round_matrix(
        team, std::get<DenseMatrix>(table), [&](size_t) { return type; },
        std::vector<float>(config.vocabulary_width, 1), tables);
  };
  round_table(rounded.head, true);
  if (config.tied_head) {
    rounded.embedding = rounded.head;
  } else {
    round_table(rounded.embedding, false);
  }
  const auto round_layer = [&](size_t index, Layer& layer, std::vector<Buffer<std::byte>>& copies) {
    for (const ProductSpec& product : config.specs[index].products) {
      for (size_t expert = 0; expert < product.matrices; ++expert) {
        size_t first = 0;
        for (SourceMatrix::Part& part : std::get<SourceMatrix>(layer.matrices[product][expert]).parts) {
          const auto type_of = [&](size_t output) {
            return baseline_type(config, product, part_holding(product, first + output));
          };
          round_matrix(team, part.weights, type_of, survey.matrix(product, expert).input_squares, copies);
          first += part.weights.outputs;
        }
      }
    }
  };
  return kl_of_altered(team, source, std::move(rounded), round_layer, reference, "measuring Q4_K_M", reporter);
}

}  // namespace hotrow
