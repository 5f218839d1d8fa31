#include "predictor/calibration/calibration.h"

#include <algorithm>
#include <cmath>

namespace hotrow {
namespace {

struct WeightedSums {
  std::vector<double> values;  // [width]
  double weight = 0;
  double uses = 0;
};

// Sums term(expert, input index, value) over each expert's uses, weighted by the squared router weight, and adds
// `prior_uses` average uses of the layer. `by_cost` weights by the costs instead, and takes in the sinks.
template <class Term>
std::vector<WeightedSums> pooled_sums(std::span<const InputSamples> experts, size_t width, bool by_cost, Term term) {
  std::vector<WeightedSums> sums(experts.size(), {std::vector<double>(width)});
  WeightedSums layer{std::vector<double>(width)};
  for (size_t expert = 0; expert < experts.size(); ++expert) {
    const InputSamples& samples = experts[expert];
    WeightedSums& sum = sums[expert];
    for (size_t use = 0; use < samples.uses(); ++use) {
      if (samples.sinks[use] && !by_cost) continue;
      const float weight =
          by_cost && !samples.costs.empty() ? samples.costs[use] : samples.weights[use] * samples.weights[use];
      const float* x = &samples.inputs[use * width];
      double* values = sum.values.data();
#pragma omp simd
      for (size_t i = 0; i < width; ++i) values[i] += weight * term(expert, i, x[i]);
      sum.weight += weight;
      ++layer.uses;
    }
    for (size_t i = 0; i < width; ++i) layer.values[i] += sum.values[i];
    layer.weight += sum.weight;
  }
  const double share = prior_uses / std::max(1.0, layer.uses);
  for (WeightedSums& sum : sums) {
    for (size_t i = 0; i < width; ++i) sum.values[i] += share * layer.values[i];
    sum.weight += share * layer.weight;
  }
  return sums;
}

}  // namespace

InputRecorder::InputRecorder(const LayerSpec& layer) {
  for (const ProductSpec& product : layer.products) samples_.emplace_back(product.matrices);
}

void InputRecorder::observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) {
  InputSamples& samples = samples_[product][expert];
  for (const MatrixUse& use : uses) {
    samples.inputs.insert(samples.inputs.end(), use.input, use.input + product.inputs);
    samples.weights.push_back(use.weight);
    samples.sinks.push_back(use.sink);
  }
}

std::vector<InputStatistics> input_statistics(std::span<const InputSamples> experts, size_t width, bool centre) {
  std::vector<InputStatistics> statistics(experts.size(), {std::vector<float>(width)});
  if (centre) {
    const auto sums = pooled_sums(experts, width, false, [](size_t, size_t, float value) { return value; });
    for (size_t expert = 0; expert < experts.size(); ++expert) {
      for (size_t i = 0; i < width && sums[expert].weight > 0; ++i) {
        statistics[expert].mean[i] =
            to_float(to_bfloat(static_cast<float>(sums[expert].values[i] / sums[expert].weight)));
      }
    }
  }
  const auto sums = pooled_sums(experts, width, true, [&](size_t expert, size_t i, float value) {
    const float centred = value - statistics[expert].mean[i];
    return centred * centred;
  });
  for (size_t expert = 0; expert < experts.size(); ++expert) {
    statistics[expert].energy.assign(sums[expert].values.begin(), sums[expert].values.end());
  }
  return statistics;
}

void append_use_energies(const PackedMatrix& matrix, const InputSamples& samples, std::vector<float>& energies) {
  const size_t width = matrix.header.inputs;
  std::vector<float> means(width), scales(width);  // by input; exact rows keep a scale of zero
  for (size_t row = 0; row < matrix.rows(); ++row) {
    means[matrix.row_input[row]] = to_float(matrix.row_mean[row]);
    scales[matrix.row_input[row]] = to_float(matrix.row_scale[row]);
  }
  for (size_t use = 0; use < samples.uses(); ++use) {
    const float* x = &samples.inputs[use * width];
    float energy = 0;
#pragma omp simd reduction(+ : energy)
    for (size_t i = 0; i < width; ++i) {
      const float coefficient = (x[i] - means[i]) * scales[i];
      energy += coefficient * coefficient;
    }
    energies.push_back(energy * samples.weights[use] * samples.weights[use] / static_cast<float>(matrix.rows()));
  }
}

std::vector<float> mean_squares(const InputSamples& samples, size_t width) {
  std::vector<float> squares(width, samples.uses() > 0 ? 0 : 1);
  const float share = 1 / static_cast<float>(std::max<size_t>(samples.uses(), 1));
  for (size_t use = 0; use < samples.uses(); ++use) {
    const float* x = &samples.inputs[use * width];
#pragma omp simd
    for (size_t i = 0; i < width; ++i) squares[i] += share * x[i] * x[i];
  }
  return squares;
}

float median(std::vector<float> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

}  // namespace hotrow
