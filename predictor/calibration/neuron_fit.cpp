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

// A truncated SVD, by subspace iteration, of the weights whitened by the inputs' covariance.
class Fit {
 public:
  Fit(const NeuronEvidence& evidence, size_t rank, DenseProduct multiply)
      : multiply_(multiply),
        worth_(evidence.worth),
        width_(evidence.first.weights.inputs),
        neurons_(evidence.first.weights.outputs),
        mean_(width_),
        covariance_(width_, width_),
        weights_(neurons_, width_),
        features_(rank, width_),
        loadings_(0, 0) {
    estimate_inputs(evidence.inputs);
    standardize(evidence.first);
    const Floats by_input = transposed(weights_);
    for (size_t k = 0; k < rank; ++k) std::copy_n(weights_[k * neurons_ / rank], width_, features_[k]);
    order_features();
    for (int step = 0; step < power_steps; ++step) {
      features_ = times(transposed(loadings_), by_input);
      for (size_t k = 0; k < rank; ++k) scale(features_[k], width_, 1 / explained_[k]);
      order_features();
    }
  }

  NeuronPredictor predictor(size_t rank) const {
    NeuronPredictor result{rank, mean_, {features_[0], features_[0] + rank * width_}};
    // Features and their loadings take the root of the spectrum each, since both are rounded in blocks along it.
    std::vector<float> balance(rank), costs;
    for (size_t k = 0; k < rank; ++k) {
      balance[k] = std::pow(std::max(explained_[k], 1e-2F), 0.25F);
      scale(&result.reduce[k * width_], width_, balance[k]);
    }
    for (size_t n = 0; n < neurons_; ++n) {
      const float error = std::sqrt(std::max(1 - dot(loadings_[n], loadings_[n], rank), 0.F) + rounding_variance);
      for (size_t k = 0; k < rank; ++k) result.expand.push_back(loadings_[n][k] / (error * balance[k]));
      result.bias.push_back(mean_sums_[n] / (error * deviations_[n]));
      costs.push_back(std::log(error * deviations_[n] * worth_[n] + tiny));
    }
    const float typical = median(costs);
    for (size_t n = 0; n < neurons_; ++n) result.bias[n] += margin_per_log * (costs[n] - typical);
    return result;
  }

 private:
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
  void standardize(const SourceMatrix::Part& first) {
    for (size_t n = 0; n < neurons_; ++n) read_weights(first.weights, n, 0, width_, weights_[n]);
    const Floats spread = times(weights_, covariance_);
    for (size_t n = 0; n < neurons_; ++n) {
      mean_sums_.push_back(dot(weights_[n], mean_.data(), width_) + (first.bias.empty() ? 0 : first.bias[n]));
      deviations_.push_back(std::sqrt(std::max(dot(weights_[n], spread[n], width_), tiny)));
      scale(weights_[n], width_, 1 / deviations_[n]);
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

    const Floats by_feature = times(spread, weights_);
    const Spectrum told = spectrum_of(times(by_feature, by_feature));
    features_ = times(told.vectors, transposed(features_));
    loadings_ = times(transposed(by_feature), told.vectors);
    explained_ = told.values;
  }

  DenseProduct multiply_;
  std::span<const float> worth_;
  size_t width_;
  size_t neurons_;
  std::vector<float> mean_;        // [width]
  Floats covariance_;              // [width, width]
  std::vector<float> mean_sums_;   // [neurons]
  std::vector<float> deviations_;  // [neurons] of the sums
  Floats weights_;                 // [neurons, width] over their deviations
  Floats features_;                // [rank, width]
  Floats loadings_;                // [neurons, rank] the correlation of each sum with each feature
  std::vector<float> explained_;   // [rank] squared loadings, summed over the neurons
};

}  // namespace

std::vector<NeuronPredictor> fit_neuron_predictors(const NeuronEvidence& evidence, std::span<const size_t> ranks,
                                                   DenseProduct multiply) {
  const Fit fit(evidence, ranks.back(), multiply);
  std::vector<NeuronPredictor> predictors;
  predictors.reserve(ranks.size());
  for (const size_t rank : ranks) predictors.push_back(fit.predictor(rank));
  return predictors;
}

}  // namespace hotrow
