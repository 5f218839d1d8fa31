#include "predictor/calibration/neuron_fit.h"

#define EIGEN_NO_DEBUG
#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Eigenvalues>
#include <algorithm>
#include <cmath>
#include <numeric>

#include "predictor/calibration/calibration.h"

namespace hotrow {
namespace {

constexpr int power_steps = 2;
constexpr float rounding_variance = 0.01F;  // of the predictor's own weights, over the variance of a sum
// Near the threshold, one more deviation of score makes a skip e^2.5 times as costly; the cost goes with the square of
// worth times deviation.
constexpr float margin_per_log = 2 / 2.5F;
constexpr float tiny = 1e-20F;
constexpr size_t most_sampled_neurons = 16384;  // of several experts, to choose the features that they share

// Eigen only solves the small eigenproblems. Its products would be held to baseline x86-64 and to one thread.
struct Floats {
  Floats(size_t row_count, size_t column_count) : rows(row_count), columns(column_count), values(rows * columns) {}
  float* operator[](size_t row) { return &values[row * columns]; }
  const float* operator[](size_t row) const { return &values[row * columns]; }

  size_t rows;
  size_t columns;
  std::vector<float> values;
};

float dot(const float* a, const float* b, size_t count) { return std::inner_product(a, a + count, b, 0.F); }

void scale(float* values, size_t count, float factor) {
  for (size_t i = 0; i < count; ++i) values[i] *= factor;
}

Floats transposed(const Floats& matrix) {
  constexpr size_t strip = 16;
  Floats result(matrix.columns, matrix.rows);
  for (size_t first = 0; first < matrix.rows; first += strip) {
    for (size_t column = 0; column < matrix.columns; ++column) {
      for (size_t row = first; row < std::min(first + strip, matrix.rows); ++row) {
        result[column][row] = matrix[row][column];
      }
    }
  }
  return result;
}

struct Spectrum {
  std::vector<float> values;  // descending, and positive
  Floats vectors;             // one in each row
};

Spectrum spectrum_of(const Floats& gram) {
  const auto size = static_cast<Eigen::Index>(gram.rows);
  const Eigen::SelfAdjointEigenSolver<Eigen::MatrixXf> solver(Eigen::Map<const Eigen::MatrixXf>(gram[0], size, size));
  const float noise = std::max(1e-6F * solver.eigenvalues()[size - 1], tiny);
  Spectrum spectrum{{}, {gram.rows, gram.rows}};
  for (Eigen::Index k = size - 1; k >= 0; --k) {
    std::copy_n(solver.eigenvectors().data() + k * size, size, spectrum.vectors[spectrum.values.size()]);
    spectrum.values.push_back(std::max(solver.eigenvalues()[k], noise));
  }
  return spectrum;
}

struct Neurons {
  Floats weights;                 // [neurons, width]
  std::vector<float> mean_sums;   // [neurons] at first only the biases
  std::vector<float> deviations;  // [neurons] of the sums
};

// Every `step`-th neuron.
Neurons read_neurons(std::span<const SourceMatrix::Part> experts, size_t step) {
  const size_t width = experts.front().weights.inputs;
  size_t count = 0;
  for (const SourceMatrix::Part& expert : experts) count += divide_up(expert.weights.outputs, step);
  Neurons neurons{{count, width}};
  for (const SourceMatrix::Part& expert : experts) {
    for (size_t n = 0; n < expert.weights.outputs; n += step) {
      read_weights(expert.weights, n, 0, width, neurons.weights[neurons.mean_sums.size()]);
      neurons.mean_sums.push_back(expert.bias.empty() ? 0 : expert.bias[n]);
    }
  }
  return neurons;
}

// A truncated SVD, by subspace iteration, of the weights whitened by the inputs' covariance.
class Fit {
 public:
  Fit(const NeuronEvidence& evidence, size_t rank, DenseProduct multiply)
      : multiply_(multiply),
        evidence_(evidence),
        width_(evidence.first.front().weights.inputs),
        mean_(width_),
        covariance_(width_, width_),
        sample_(read_neurons(evidence.first,
                             evidence.first.size() > 1 ? divide_up(evidence.worth.size(), most_sampled_neurons) : 1)),
        features_(rank, width_),
        loadings_(0, 0) {
    estimate_inputs(evidence.inputs);
    standardize(sample_);
    const Floats by_input = transposed(sample_.weights);
    for (size_t k = 0; k < rank; ++k)
      std::copy_n(sample_.weights[k * sample_.weights.rows / rank], width_, features_[k]);
    order_features();
    for (int step = 0; step < power_steps; ++step) {
      features_ = times(transposed(loadings_), by_input);
      for (size_t k = 0; k < rank; ++k) scale(features_[k], width_, 1 / explained_[k]);
      order_features();
    }
  }

  std::vector<NeuronPredictor> predictors(std::span<const size_t> ranks) const {
    std::vector<Unfinished> all(ranks.size());
    for (size_t i = 0; i < ranks.size(); ++i) {
      all[i].predictor = {ranks[i], mean_, {features_[0], features_[0] + ranks[i] * width_}};
      for (size_t k = 0; k < ranks[i]; ++k) scale(&all[i].predictor.reduce[k * width_], width_, balance(k));
    }
    if (evidence_.first.size() == 1) {
      for (Unfinished& one : all) add_neurons(sample_, loadings_, one);
    } else {
      add_experts(all);
    }
    std::vector<NeuronPredictor> finished;
    for (Unfinished& one : all) {
      const float typical = median(one.costs);
      for (size_t n = 0; n < one.costs.size(); ++n) one.predictor.bias[n] += margin_per_log * (one.costs[n] - typical);
      finished.push_back(std::move(one.predictor));
    }
    return finished;
  }

 private:
  struct Unfinished {
    NeuronPredictor predictor;  // without its margins
    std::vector<float> costs;   // [neurons] the log of what missing each costs
  };

  // Features and their loadings take the root of the spectrum each, since both are rounded in blocks along it.
  float balance(size_t feature) const { return std::pow(std::max(explained_[feature], 1e-2F), 0.25F); }

  void add_neurons(const Neurons& neurons, const Floats& loadings, Unfinished& to) const {
    NeuronPredictor& predictor = to.predictor;
    std::vector<float> balances(predictor.rank);
    for (size_t k = 0; k < predictor.rank; ++k) balances[k] = balance(k);
    for (size_t n = 0; n < loadings.rows; ++n) {
      const float error =
          std::sqrt(std::max(1 - dot(loadings[n], loadings[n], predictor.rank), 0.F) + rounding_variance);
      for (size_t k = 0; k < predictor.rank; ++k) predictor.expand.push_back(loadings[n][k] / (error * balances[k]));
      predictor.bias.push_back(neurons.mean_sums[n] / (error * neurons.deviations[n]));
      to.costs.push_back(std::log(error * neurons.deviations[n] * evidence_.worth[to.costs.size()] + tiny));
    }
  }

  // One at a time, since all their weights in float may not fit in memory.
  void add_experts(std::span<Unfinished> all) const {
    const Floats spread = times(features_, covariance_);
    for (const SourceMatrix::Part& expert : evidence_.first) {
      Neurons neurons = read_neurons({&expert, 1}, 1);
      standardize(neurons);
      const Floats loadings = times(neurons.weights, spread);
      for (Unfinished& one : all) add_neurons(neurons, loadings, one);
    }
  }

  // a times the transpose of b.
  Floats times(const Floats& a, const Floats& b) const {
    Floats result(a.rows, b.rows);
    const DenseMatrix weights{std::as_bytes(std::span(b.values)).data(), WeightType::f32, b.rows, b.columns};
    constexpr size_t batch = 128;  // rows of `a` that stay in the cache
    std::vector<MatrixUse> uses;
    for (size_t row = 0; row < a.rows; ++row) {
      uses.push_back({a[row], result[row]});
      if (uses.size() < batch && row + 1 < a.rows) continue;
      multiply_(weights, uses);
      uses.clear();
    }
    return result;
  }

  // With fewer tokens than inputs, most directions look empty. Shrinking towards the diagonal keeps them in the fit,
  // and in each neuron's error.
  void estimate_inputs(std::span<const float> inputs) {
    const size_t tokens = inputs.size() / width_;
    Floats centred(width_, tokens);
    for (size_t i = 0; i < width_; ++i) {
      for (size_t t = 0; t < tokens; ++t) centred[i][t] = inputs[t * width_ + i];
      mean_[i] = std::accumulate(centred[i], centred[i] + tokens, 0.F) / tokens;
      for (size_t t = 0; t < tokens; ++t) centred[i][t] -= mean_[i];
    }
    covariance_ = times(centred, centred);
    float trace = 0;
    for (size_t i = 0; i < width_; ++i) trace += covariance_[i][i];
    for (size_t i = 0; i < width_; ++i) {
      const float variance = (covariance_[i][i] + 1e-4F * trace / width_) / tokens + 1e-8F;
      scale(covariance_[i], width_, 1.F / (tokens + width_));
      covariance_[i][i] = variance;
    }
  }

  // Only a sum's sign matters, so every neuron counts alike.
  void standardize(Neurons& neurons) const {
    const Floats spread = times(neurons.weights, covariance_);
    for (size_t n = 0; n < spread.rows; ++n) {
      neurons.mean_sums[n] += dot(neurons.weights[n], mean_.data(), width_);
      neurons.deviations.push_back(std::sqrt(std::max(dot(neurons.weights[n], spread[n], width_), tiny)));
      scale(neurons.weights[n], width_, 1 / neurons.deviations[n]);
    }
  }

  // Within their span, makes the features uncorrelated and of unit variance, with the most telling first.
  void order_features() {
    const size_t rank = features_.rows;
    Floats spread = times(features_, covariance_);
    Spectrum own = spectrum_of(times(features_, spread));
    for (size_t k = 0; k < rank; ++k) scale(own.vectors[k], rank, 1 / std::sqrt(own.values[k]));
    features_ = times(own.vectors, transposed(features_));
    spread = times(own.vectors, transposed(spread));

    const Floats by_feature = times(spread, sample_.weights);
    const Spectrum told = spectrum_of(times(by_feature, by_feature));
    features_ = times(told.vectors, transposed(features_));
    loadings_ = times(transposed(by_feature), told.vectors);
    explained_ = told.values;
  }

  DenseProduct multiply_;
  const NeuronEvidence& evidence_;
  size_t width_;
  std::vector<float> mean_;       // [width]
  Floats covariance_;             // [width, width]
  Neurons sample_;                // with weights over their deviations
  Floats features_;               // [rank, width]
  Floats loadings_;               // [neurons, rank] the correlation of each sampled sum with each feature
  std::vector<float> explained_;  // [rank] squared loadings, summed over the neurons
};

}  // namespace

std::vector<NeuronPredictor> fit_neuron_predictors(const NeuronEvidence& evidence, std::span<const size_t> ranks,
                                                   DenseProduct multiply) {
  return Fit(evidence, ranks.back(), multiply).predictors(ranks);
}

}  // namespace hotrow
