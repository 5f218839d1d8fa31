#include "gpu/blas/tuner.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>

#include "gpu/driver/memory.h"
#include "gpu/driver/uploader.h"
#include "runtime/base/error.h"
#include "runtime/weights/fp8.h"
#include "runtime/weights/scalar.h"

namespace hotrow::gpu {
namespace {

constexpr int suggested_candidates = 8, timed_runs = 5;
// Operands repeat after a prime number of values, so that no two rows are alike.
constexpr size_t period = 65521, checked_sums = 256;

// Random operands on the card, and what some of their sums must be. Zeros would run faster than real data does.
class Trial {
 public:
  Trial(Context& context, const Gemm& gemm, const GemmMemory& memory)
      : gemm_(gemm),
        memory_(memory),
        stream_(context),
        start_(context, Event::Timing::on),
        stop_(context, Event::Timing::on),
        results_(context, checked_sums * sizeof(float), "checking a GEMM") {
    Uploader uploader(context);
    weights_ = fill(uploader, memory.weights, size_t{gemm.m} * gemm.k);
    tokens_ = fill(uploader, memory.tokens, size_t{gemm.n} * gemm.k);
    for (size_t i = 0; i < std::max(gemm.m, gemm.n); ++i)
      factors_.push_back(0.5F + static_cast<float>(random_() % 256) / 256);
    for (const float* vector : {memory.output_scales, memory.bias})
      uploader.copy(vector, std::as_bytes(std::span(factors_).first(gemm.m)));
    uploader.copy(memory.token_scales, std::as_bytes(std::span(factors_).first(gemm.n)));
    uploader.finish();
    add_sample(0, 0);
    add_sample(gemm.m - 1, gemm.n - 1);
    while (samples_.size() < checked_sums) add_sample(random_() % gemm.m, random_() % gemm.n);
  }

  // Also warms the algorithm up.
  bool is_right(const Matmul& matmul, const lt::Algorithm& algorithm) {
    stream_.memset(memory_.sums, 0x7F, (size_t{gemm_.n - 1} * gemm_.stride + gemm_.m) * sizeof(float));
    if (!matmul.queue(algorithm, stream_)) return false;
    float* results = results_.host<float>();
    for (size_t i = 0; i < samples_.size(); ++i)
      stream_.copy_to_host(results + i, memory_.sums + samples_[i].at, sizeof(float));
    stream_.synchronize();
    return std::equal(samples_.begin(), samples_.end(), results, [&](const Sample& sample, float result) {
      return gemm_.number == Number::int8 ? std::bit_cast<int32_t>(result) == sample.value
                                          : std::fabs(result - sample.value) <= sample.tolerance;
    });
  }

  double seconds(const Matmul& matmul, const lt::Algorithm& algorithm) {
    bool ran = matmul.queue(algorithm, stream_);  // keeps the card busy while the first timed run is queued
    stream_.record(start_);
    for (int run = 0; run < timed_runs; ++run) ran &= matmul.queue(algorithm, stream_);
    stream_.record(stop_);
    stop_.synchronize();
    return ran ? stop_.seconds_since(start_) / timed_runs : INFINITY;
  }

 private:
  struct Sample {
    size_t at;
    double value;
    double tolerance;
  };

  // Small whole numbers, which every type holds exactly. Returns one period of them.
  std::vector<float> fill(Uploader& uploader, const uint8_t* target, size_t count) {
    const size_t size = size_of(gemm_.number);
    std::vector<float> values(period);
    std::vector<std::byte> bytes(period * size);
    for (size_t i = 0; i < period; ++i) {
      const int value = static_cast<int>(random_() % 31) - 15;
      const float real = values[i] = static_cast<float>(value);
      const uint16_t bits[] = {static_cast<uint16_t>(value), float_to_fp8(real), static_cast<uint16_t>(to_half(real)),
                               static_cast<uint16_t>(to_bfloat(real))};
      std::memcpy(&bytes[i * size], &bits[static_cast<size_t>(gemm_.number)], size);
    }
    for (size_t first = 0; first < count; first += period)
      uploader.copy(target + first * size, std::span(bytes).first(std::min(period, count - first) * size));
    return values;
  }

  void add_sample(size_t output, size_t token) {
    double sum = 0;
    for (size_t i = 0; i < gemm_.k; ++i)
      sum += weights_[(output * gemm_.k + i) % period] * tokens_[(token * gemm_.k + i) % period];
    if (gemm_.scales) sum *= static_cast<double>(factors_[output]) * factors_[token];
    if (gemm_.bias) sum += factors_[output];
    if (gemm_.activation != 0)
      sum = NeuronRule{gemm_.activation == lt::epilogue_relu ? Activation::relu : Activation::gelu_tanh}(
          static_cast<float>(sum), 1);
    // Against a typical sum. FP8 tensor cores keep only about 14 bits of theirs.
    samples_.push_back(
        {token * gemm_.stride + output, sum, 80 * std::sqrt(gemm_.k) * (gemm_.number == Number::fp8 ? 1e-2 : 1e-4)});
  }

  Gemm gemm_;
  GemmMemory memory_;
  Stream stream_;
  Event start_, stop_;
  PinnedBuffer results_;
  std::mt19937 random_;
  std::vector<float> weights_, tokens_, factors_;
  std::vector<Sample> samples_;
};

}  // namespace

std::vector<TunedGemm> tune(Context& context, const BlasLibrary& library, AlgorithmCache& cache,
                            std::span<const Gemm> gemms, const GemmMemory& memory, bool exhaustive,
                            Reporter& reporter) {
  std::vector<TunedGemm> results;
  for (const Gemm& gemm : gemms) {
    reporter.progress("tuning", results.size(), gemms.size());
    TunedGemm& result = results.emplace_back(TunedGemm{gemm});
    const Matmul matmul(library, gemm, memory);
    const auto known = cache.find(gemm, memory.workspace_bytes);
    if (known && (known->exhaustive || !exhaustive) && matmul.accepts(known->algorithm)) continue;

    std::vector<lt::Algorithm> candidates = matmul.suggestions(suggested_candidates);
    for (const lt::Algorithm& other : exhaustive ? matmul.all_configurations() : std::vector<lt::Algorithm>())
      candidates.push_back(other);
    Trial trial(context, gemm, memory);
    const lt::Algorithm* best = nullptr;
    for (const lt::Algorithm& candidate : candidates) {
      ++result.candidates;
      if (!trial.is_right(matmul, candidate)) {
        ++result.wrong;
        continue;
      }
      const double seconds = trial.seconds(matmul, candidate);
      if (best == nullptr) result.heuristic_seconds = seconds;
      if (best == nullptr || seconds < result.best_seconds) best = &candidate, result.best_seconds = seconds;
    }
    if (best == nullptr) {
      throw Error(fmt::format("no algorithm of {} gives the right {} product of {} by {} by {}", library.describe(),
                              name_of(gemm.number), gemm.m, gemm.n, gemm.k),
                  "choose another --gemm, or upgrade cuBLAS");
    }
    cache.save(gemm, memory.workspace_bytes, {*best, exhaustive});
  }
  reporter.progress("tuning", gemms.size(), gemms.size());
  return results;
}

}  // namespace hotrow::gpu
