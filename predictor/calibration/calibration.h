#pragma once

#include <vector>

#include "predictor/placement/observer.h"
#include "runtime/model/config.h"

// The constants that selection needs, taken from the inputs that a layer sees on calibration text.
namespace hotrow {

// What one matrix was given.
struct InputSamples {
  std::vector<float> inputs;   // [uses, width]
  std::vector<float> weights;  // [uses] from the router
  std::vector<bool> sinks;     // [uses]
  std::vector<float> costs;    // [uses] of an error, in any unit; if empty, the squared router weights

  size_t uses() const { return weights.size(); }
};

// Keeps the inputs of one layer's products.
class InputRecorder final : public ProductObserver {
 public:
  explicit InputRecorder(const LayerSpec& layer);
  void observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) override;
  std::span<InputSamples> samples(const ProductSpec& product) { return samples_[product]; }

 private:
  PerProduct<std::vector<InputSamples>> samples_;
};

// The layer's statistics count as this many uses of each expert.
constexpr double prior_uses = 16;

struct InputStatistics {
  std::vector<float> mean;    // [width] exactly representable as BFloat
  std::vector<float> energy;  // [width] cost * (input - mean)^2, summed over the uses
};

// For each of a layer's experts. One that calibration rarely reached leans on the statistics of them all.
// Without `centre` the means are zero.
std::vector<InputStatistics> input_statistics(std::span<const InputSamples> experts, size_t width, bool centre);

// For each use, the mean of (router weight * coefficient)^2 over the matrix's rows.
void append_use_energies(const PackedMatrix& matrix, const InputSamples& samples, std::vector<float>& energies);

// [width] The mean square of each input, by which llama.cpp's importance matrix weights a rounding error. All ones
// without samples.
std::vector<float> mean_squares(const InputSamples& samples, size_t width);

float median(std::vector<float> values);

}  // namespace hotrow
