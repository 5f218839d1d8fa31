// Predicts a token's time on many threads, from its tasks' times on one (docs/threads.md). Memory is taken to be as
// fast for each of them. Two real threads check the prediction.
#include <fmt/core.h>

#include <algorithm>
#include <thread>

#include "cpu/device.h"
#include "cpu/machine/isa.h"
#include "predictor/calibration/calibration.h"
#include "runtime/base/units.h"
#include "runtime/loading/packed_file.h"
#include "tests/support/generated_model.h"
#include "tests/support/helpers.h"
#include "tests/tools/tool.h"

namespace hotrow::test {
namespace {

constexpr double job_seconds = 1.5e-6;   // to start the threads, and to learn that the last has ended
constexpr double task_seconds = 0.2e-6;  // to claim one and count it done
constexpr double shared_bytes_per_second = 15e9;
constexpr size_t excerpt_layers = 8, sample_tokens = 5, takes = 5;

// The times of the same work's tasks, and of the caller's stretches between them, in several takes. Each counts with
// its median: an interrupt would hold up its whole job, and one thread meets as many in a job as all the threads
// together.
class Recording final : public cpu::Team::Recorder {
 public:
  explicit Recording(size_t threads) : threads_(threads) {}

  void take(FunctionRef<void()> work) {
    job_sizes_.clear();
    next_ = 0;
    started_ = now_seconds();
    work();
    end_stretch();
  }

  void run(size_t count, cpu::Team::Task task) override {
    if (count <= 1) return count == 1 ? task(0, 0) : void();
    job_sizes_.push_back(count);
    end_stretch();
    for (size_t index = 0; index < count; ++index) {
      task(index, 0);
      end_stretch();
    }
  }

  void note_shared_bytes(size_t bytes) override {
    const double from_others = 1 - 1 / static_cast<double>(threads_);
    started_ -= from_others * static_cast<double>(bytes) / shared_bytes_per_second;
  }

  // Gives each task to the thread that is free first.
  double simulated_seconds() const {
    auto stretch = stretches_.begin();
    double seconds = median(*stretch++);
    for (const size_t tasks : job_sizes_) {
      std::vector<double> ends(threads_, job_seconds);
      for (size_t task = 0; task < tasks; ++task) *std::ranges::min_element(ends) += task_seconds + median(*stretch++);
      seconds += std::ranges::max(ends) + median(*stretch++);
    }
    return seconds;
  }

 private:
  void end_stretch() {
    const double seconds = now_seconds() - started_;
    if (next_ == stretches_.size()) stretches_.emplace_back();
    stretches_[next_++].push_back(static_cast<float>(seconds));
    started_ = now_seconds();
  }

  size_t threads_;
  std::vector<size_t> job_sizes_;
  std::vector<std::vector<float>> stretches_;  // [stretches, takes]
  size_t next_ = 0;
  double started_ = 0;
};

// Decodes a token at one depth over and over, through the first layers and the head.
class Decoding {
 public:
  Decoding(const Model& model, size_t depth, size_t threads)
      : team_(cpu::choose_kernels("auto"), threads),
        device_(team_, model, depth + 1, 512),
        depth_(depth),
        logits_(model.config.vocabulary) {
    device_.cache().sequence(0).expect(depth + 1);
    device_.cache().sequence(0).checkpoint(depth);
    fill_cache();
  }

  void run_layers(const Token& token) {
    device_.begin({{&token, 1}, depth_, Reading::selected, logits_.span()});
    device_.embed();
    hotrow::run_layers(device_.model(), device_, 0, device_.model().config.layers);
  }
  void run_head() { device_.predict(); }
  cpu::Team& team() { return team_; }

 private:
  // Every position is the same, so that attention's output has the usual size, and selects as many rows.
  void fill_cache() {
    const std::vector<Token> text(device_.max_batch());
    for (size_t first = 0; first < depth_; first += text.size()) {
      device_.begin({std::span(text).first(std::min(text.size(), depth_ - first)), first});
      for (const LayerSpec& layer : device_.model().config.specs) {
        if (!std::holds_alternative<AttentionSpec>(layer.mixer)) continue;
        const std::vector<float> values = random_floats(device_.keys_and_values(layer.index, 0).size(), 1);
        for (size_t token = 0; token < device_.batch_tokens(); ++token)
          std::ranges::copy(values, device_.keys_and_values(layer.index, token).begin());
        device_.restore_cache(layer.index);
      }
    }
  }

  cpu::Team team_;
  cpu::Device device_;
  size_t depth_;
  Buffer<float> logits_;
};

// Takes of one token, on real threads or simulated ones.
class TokenTime {
 public:
  TokenTime(Decoding& decoding, Token token, bool simulated)
      : decoding_(decoding), token_(token), simulated_(simulated), layers_(recording()), head_(recording()) {}

  void take() {
    take(layers_, [&] { decoding_.run_layers(token_); });
    take(head_, [&] { decoding_.run_head(); });
  }
  // With the layers' time counted `repeats` times.
  double seconds(double repeats) const { return repeats * layers_.simulated_seconds() + head_.simulated_seconds(); }

 private:
  Recording recording() const { return Recording(decoding_.team().threads()); }
  void take(Recording& recording, FunctionRef<void()> work) {
    decoding_.team().set_recorder(simulated_ ? &recording : nullptr);  // without it, all of the work is one stretch
    recording.take(work);
    decoding_.team().set_recorder(nullptr);
  }

  Decoding& decoding_;
  Token token_;
  bool simulated_;
  Recording layers_, head_;
};

// Takes as much of the memory's bandwidth as a second thread would. It is a head behind, and so shares no cached rows.
std::jthread decode_beside(Decoding& neighbour, Token token) {
  return std::jthread([&neighbour, token](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      neighbour.run_head();
      neighbour.run_layers(token);
    }
  });
}

void simulate_threads(const std::vector<std::string>& arguments) {
  TinyShape shape = shape_named(arguments[0]);
  const size_t depth = std::stoul(arguments[1]), layers = std::min(shape.layers, excerpt_layers);
  const double repeats = static_cast<double>(shape.layers) / static_cast<double>(layers);
  shape.layers = layers;
  shape.max_context = depth + 1;
  RandomWeights weights = usual_packing;
  weights.mix.head = Precision::four;  // random logits would refine far more rows than real ones do
  const TemporaryFolder folder;        // a mapped file has huge pages, as in a real run
  GeneratedModel(shape, weights).write(folder.path() / "model.hotrow");
  const Model model = open_packed_model(Container(folder.path() / "model.hotrow"));
  Decoding alone(model, depth, 1), neighbour(model, depth, 1);
  neighbour.run_layers(0);
  // One thread takes turns with the others, since the machine's bandwidth drifts.
  const auto print_share = [&](size_t threads, bool simulated, bool beside_neighbour, std::string_view how) {
    Decoding together(model, depth, threads);
    std::vector<float> shares;
    for (const Token token : random_tokens(sample_tokens, shape.vocabulary, 1)) {
      TokenTime one(alone, token, false), all(together, token, simulated);
      for (size_t take = 0; take < takes; ++take) {
        all.take();
        const std::jthread other = beside_neighbour ? decode_beside(neighbour, 0) : std::jthread();
        one.take();
      }
      shares.push_back(static_cast<float>(one.seconds(repeats) / static_cast<double>(threads) / all.seconds(repeats)));
    }
    fmt::print("| {} | {} | {:.0f}% |\n", threads, how, 100 * median(shares));
  };
  fmt::print("| Threads | | Share of the ideal |\n|---|---|---|\n");
  print_share(2, false, false, "Measured");
  print_share(2, false, true, "Measured, against one thread that shares the memory with another");
  for (const size_t threads : {2, 4, 8, 16, 32}) print_share(threads, true, false, "Simulated");
}

}  // namespace
}  // namespace hotrow::test

int main(int argc, char** argv) {
  return hotrow::test::run_tool(argc, argv, 2, "SHAPE DEPTH", hotrow::test::simulate_threads);
}
