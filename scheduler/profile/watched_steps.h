#pragma once

#include "cpu/device.h"
#include "runtime/decoder/decoder.h"

// Runs the CPU's steps with a watcher around each, to time it or count its bytes. An ordinary run never comes here.
namespace hotrow {

enum class CpuStep {
  qkv,
  attention_out,
  gate_up,
  down,
  predictor,
  neurons,
  attention,
  router,
  norm,
  activation,
  embedding,
  head
};
constexpr size_t cpu_step_count = 12;
template <class T>
using PerCpuStep = Table<CpuStep, cpu_step_count, T>;
constexpr PerCpuStep<std::string_view> cpu_step_names{{"qkv", "attention_out", "gate_up", "down", "predictor",
                                                       "neurons", "attention", "router", "norm", "activation",
                                                       "embedding", "head"}};
constexpr size_t no_layer = SIZE_MAX;

// It must call `run` once.
using StepWatcher = FunctionRef<void(CpuStep step, size_t layer, FunctionRef<void()> run)>;

class WatchedSteps final : public LayerSteps {
 public:
  WatchedSteps(cpu::Device& device, StepWatcher watch) : device_(device), watch_(watch) {}

  // As cpu::Device::run, but through the first `layers` only.
  void run(const Batch& batch, size_t layers) {
    device_.begin(batch);
    watch_(CpuStep::embedding, no_layer, [&] { device_.embed(); });
    run_layers(device_.model(), *this, 0, layers);
    if (!batch.logits.empty()) watch_(CpuStep::head, no_layer, [&] { device_.predict(); });
  }

  void normalize(size_t layer, Branch branch) override {
    watch_(CpuStep::norm, layer, [&] { device_.normalize(layer, branch); });
  }
  void multiply(size_t layer, Role role) override {
    constexpr PerRole<CpuStep> steps{{CpuStep::qkv, CpuStep::attention_out, CpuStep::gate_up, CpuStep::down}};
    watch_(steps[role], layer, [&] { device_.multiply(layer, role); });
  }
  void attend(size_t layer) override {
    watch_(CpuStep::attention, layer, [&] { device_.attend(layer); });
  }
  void route(size_t layer) override {
    watch_(CpuStep::router, layer, [&] { device_.route(layer); });
  }
  void activate(size_t layer) override {
    watch_(CpuStep::activation, layer, [&] { device_.activate(layer); });
  }
  void predict_neurons(size_t layer) override {
    watch_(CpuStep::predictor, layer, [&] { device_.predict_neurons(layer); });
  }
  void add_neurons(size_t layer) override {
    watch_(CpuStep::neurons, layer, [&] { device_.add_neurons(layer); });
  }

 private:
  cpu::Device& device_;
  StepWatcher watch_;
};

}  // namespace hotrow
