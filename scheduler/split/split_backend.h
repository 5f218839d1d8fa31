#pragma once

#include <optional>
#include <set>

#include "cpu/device.h"
#include "gpu/model/device.h"
#include "scheduler/observe/trace.h"
#include "scheduler/split/cache_shuttle.h"
#include "scheduler/split/expert_mover.h"

namespace hotrow {

// Runs a placed model on both devices. The GPU's work is queued first, and the CPU's share overlaps it.
// Failures are DriverErrors, after which it cannot be used.
class SplitBackend final : public Backend, private LayerSteps {
 public:
  SplitBackend(gpu::Context& context, cpu::Team& team, const Model& model, Placement placement,
               gpu::PrefillPath prefill = {});

  KvCache& cache() const override { return cpu_.cache(); }
  size_t max_batch() const override { return streams_weights() ? placement_.largest_batch() : placement_.max_batch; }
  bool streams_weights() const override { return gpu_.prefill_path().streams(); }
  Traffic traffic() const override;
  void run(const Batch& batch) override;

  const Placement& placement() const { return placement_; }
  gpu::Device& gpu() { return gpu_; }
  const gpu::Device& gpu() const { return gpu_; }
  bool has_handovers() const { return handovers_; }
  bool replays_graph() const { return graphs_ && !handovers_; }
  bool moves_experts() const { return mover_.has_value(); }
  size_t experts_moved() const { return mover_ ? mover_->moves_made() : 0; }
  double measure_gpu_bandwidth() { return gpu_.measure_bandwidth(); }

  cpu::Device& cpu() { return cpu_; }
  // From now on the host has these layers' KV cache too.
  void mirror_cache_of(std::span<const size_t> layers);
  // While set, batches do not count towards moving experts.
  void hold_experts(bool holds) { holds_experts_ = holds; }
  // Sees the CPU's share of each product.
  void set_observer(ProductObserver* observer) { cpu_.set_observer(observer); }
  // Decoded tokens take these choices, as they stand at each run(), in place of their own. Null ends that.
  void follow_choices(const TokenChoices* choices);
  // Adds the steps of both devices to `trace`, which must outlive this. Not together with follow_choices().
  void trace_into(Trace& trace);

 private:
  static constexpr std::string_view waiting = "wait for the GPU";

  template <class Work>
  void traced(std::string_view name, size_t layer, const Work& work) {
    if (trace_ != nullptr) return trace_->time(Trace::Lane::cpu, name, layer, work);
    work();
  }
  void run_cpu_layers(std::span<const Token> tokens, size_t end);

  void add_ngrams(size_t layer) override;
  void normalize(size_t layer, Branch branch) override;
  void activate(const ProductSpec& /*gate_up*/) override {}  // the GPU applies it in the next product
  void multiply(const ProductSpec& product) override;
  void mix(size_t layer) override;
  void route(size_t layer) override { gpu_.route(layer); }
  void predict_neurons(size_t layer) override { gpu_.predict_neurons(layer); }
  void add_neurons(size_t layer) override;

  void multiply_shared(const ProductSpec& product);
  void add_experts(const ProductSpec& after);
  void multiply_experts(size_t layer);
  void settle_experts();
  template <class Fetch>
  void await_gpu(size_t layer, const Fetch& fetch) {
    settle_experts();
    traced(waiting, layer, fetch);
  }

  void give_residuals(RowsView to) const;
  void take_residuals(RowsView from, size_t count) const;
  void look_up_ngrams();
  void queue_gpu_layers(size_t predictions);
  size_t end_layer(size_t predictions) const {
    return predictions > 0 || wants_hidden_ ? config_.layers : config_.first_stateless_layer();
  }
  size_t first_gpu_layer() const { return streams_ ? 0 : placement_.first_gpu_layer; }
  bool visits_gpu(size_t layer) const {
    return streams_ && gpu::CacheMemory::is_visitor(cache().layout(), placement_, layer);
  }
  void record_token();
  void run_steps(const Batch& batch);
  void run_part(const Batch& batch);

  const Model& model_;
  const ModelConfig& config_;
  Placement placement_;
  bool handovers_;
  bool graphs_;
  bool streams_ = false;       // in this batch
  bool wants_hidden_ = false;  // likewise
  bool holds_experts_ = false;
  cpu::Device cpu_;
  gpu::Device gpu_;
  std::optional<ExpertMover> mover_;
  std::optional<CacheShuttle> shuttle_;
  std::set<size_t> mirrored_layers_;
  std::optional<size_t> owed_experts_;  // the layer for whose experts the GPU's gate is closed
  Trace* trace_ = nullptr;
  uint64_t uncounted_gpu_bytes_ = 0;  // the KV cache and routers, which kernels do not count
};

}  // namespace hotrow
