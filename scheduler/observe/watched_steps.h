#pragma once

#include "cpu/device.h"
#include "runtime/decoder/decoder.h"

// Runs the CPU's steps with a watcher around each, to time it or count its bytes. An ordinary run never comes here.
namespace hotrow {

constexpr size_t no_layer = SIZE_MAX;

struct CpuStep {
  enum Kind { product, predictor, neurons, router, attention, norm, activation, embedding, head };
  Kind kind;
  std::string_view name;
  size_t layer = no_layer;
};

// It must call `run` once.
using StepWatcher = FunctionRef<void(const CpuStep& step, FunctionRef<void()> run)>;

class WatchedSteps final : public LayerSteps {
 public:
  WatchedSteps(cpu::Device& device, StepWatcher watch) : device_(device), watch_(watch) {}

  // As cpu::Device::run, but through the first `layers` only.
  void run(const Batch& batch, size_t layers) {
    device_.begin(batch);
    watch_({CpuStep::embedding, "embedding"}, [&] { device_.embed(); });
    run_layers(device_.model(), *this, 0, layers);
    if (!batch.logits.empty()) watch_({CpuStep::head, "head"}, [&] { device_.predict(); });
  }

  void add_ngrams(size_t layer) override {
    watch_({CpuStep::embedding, "n-grams", layer}, [&] { device_.add_ngrams(layer); });
  }
  void normalize(size_t layer, Branch branch) override {
    watch_({CpuStep::norm, "norm", layer}, [&] { device_.normalize(layer, branch); });
  }
  void multiply(const ProductSpec& product) override {
    watch_({CpuStep::product, product.name, product.layer}, [&] { device_.multiply(product); });
  }
  void mix(size_t layer) override {
    watch_({CpuStep::attention, device_.model().config.specs[layer].mixer_name(), layer}, [&] { device_.mix(layer); });
  }
  void route(size_t layer) override {
    watch_({CpuStep::router, "router", layer}, [&] { device_.route(layer); });
  }
  void activate(const ProductSpec& gate_up) override {
    watch_({CpuStep::activation, "activation", gate_up.layer}, [&] { device_.activate(gate_up); });
  }
  void predict_neurons(size_t layer) override {
    watch_({CpuStep::predictor, "predictor", layer}, [&] { device_.predict_neurons(layer); });
  }
  void add_neurons(size_t layer) override {
    watch_({CpuStep::neurons, "neurons", layer}, [&] { device_.add_neurons(layer); });
  }

 private:
  cpu::Device& device_;
  StepWatcher watch_;
};

}  // namespace hotrow
