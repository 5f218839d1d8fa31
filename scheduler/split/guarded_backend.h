#pragma once

#include <memory>

#include "gpu/driver/error.h"
#include "scheduler/split/split_backend.h"

namespace hotrow {

// A split model that survives its GPU: after a fault it says so, rebuilds the KV cache on the CPU and carries on.
class GuardedBackend final : public Backend {
 public:
  struct Recovery {
    bool allowed = true;      // not if the user demanded the GPU
    uint64_t host_bytes = 0;  // what running on the CPU alone needs
    uint64_t host_limit = 0;
  };

  GuardedBackend(std::unique_ptr<gpu::Context> context, cpu::Team& team, const Model& model, Placement placement,
                 gpu::PrefillPath prefill, Recovery recovery, Reporter& reporter);

  KvCache& cache() const override { return current().cache(); }
  size_t max_batch() const override { return current().max_batch(); }
  bool streams_weights() const override { return current().streams_weights(); }
  Traffic traffic() const override;
  void run(const Batch& batch) override;

  // Null after a fault.
  SplitBackend* split() const { return split_.get(); }
  cpu::Device& host() const { return split_ ? split_->cpu() : *cpu_; }

 private:
  Backend& current() const { return split_ ? static_cast<Backend&>(*split_) : *cpu_; }
  void recover(const gpu::DriverError& error, const Batch& batch);
  void rebuild_on_cpu(const Batch& batch);

  cpu::Team& team_;
  const Model& model_;
  Recovery recovery_;
  Reporter& reporter_;
  std::unique_ptr<gpu::Context> context_;
  std::unique_ptr<SplitBackend> split_;
  std::unique_ptr<cpu::Device> cpu_;
  Traffic traffic_offset_;  // makes the counts of the CPU go on from those of the split, modulo 2^64
};

}  // namespace hotrow
