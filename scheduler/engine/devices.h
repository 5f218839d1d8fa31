#pragma once

#include <memory>
#include <optional>

#include "gpu/probe/probe.h"
#include "scheduler/check/self_check.h"
#include "scheduler/engine/machine.h"
#include "scheduler/engine/report.h"
#include "scheduler/plan/capacity.h"
#include "scheduler/plan/planner.h"
#include "scheduler/split/guarded_backend.h"

namespace hotrow {

struct DeviceRequest {
  enum class Kind { automatic, cpu, cuda };
  Kind kind = Kind::automatic;
  std::optional<uint64_t> vram_budget;  // bytes
  gpu::ProbeOptions probe;
  bool split_neurons = true;     // --disable-gpu-index turns it off
  bool recount_neurons = false;  // --reset-gpu-index
  gpu::GemmRequest gemm;
  bool self_check = false;       // of the kernels that the model needs, unless they have passed before
  size_t gpu_layers = SIZE_MAX;  // -ngl
  bool measure_again = false;    // the rates that steer a split's prefill
  bool device_prices = true;     // --one-price turns them off
  bool many_clients = false;     // whose answers must not depend on one another

  bool demands_gpu() const {
    return kind == Kind::cuda || vram_budget.value_or(0) > 0 || gemm.kind != gpu::GemmRequest::automatic;
  }
};

// Decides which devices run a model. Wherever the GPU drops out, that is an Error if the request demands it, and
// otherwise a line in the report.
class Devices {
 public:
  // Probes at once, so that a demand that cannot be met fails before a download or a pack.
  Devices(const DeviceRequest& request, bool exact);

  // For a drafter, with what `model` has left for it when it loaded.
  static Devices for_drafter(const Devices& model) { return {model, model.drafter_budget_}; }

  uint64_t vram_budget() const { return budget_; }
  // Before load(), which then plans for both.
  void leave_room_for(const Model& drafter) { drafter_ = &drafter; }

  // Binds every operation to a device and a kernel. Everything given must outlive this object. Call it once.
  Backend& load(const Model& model, const CapacityRequest& request, const Machine& machine, cpu::Team& team,
                Reporter& reporter);

  // After load(): the weights that stay on the host, the KV cache and the activations.
  uint64_t host_bytes(const Model& model) const;
  std::vector<ReportLine> report(const Model& model, const Machine& machine) const;
  Backend& backend() const { return guarded_ ? static_cast<Backend&>(*guarded_) : *cpu_; }
  // The CPU's part of it, until the next batch.
  cpu::Device& host() const { return guarded_ ? guarded_->host() : *cpu_; }
  // Null unless the GPU is in use.
  SplitBackend* split() const { return guarded_ ? guarded_->split() : nullptr; }
  const Plan* plan() const { return split() != nullptr ? &*plan_ : nullptr; }
  const gpu::DeviceFacts& gpu_facts() const { return facts_; }

 private:
  Devices(const Devices& model, uint64_t budget);

  void choose_split_capacity(const Model& model, const CapacityRequest& request, uint64_t memory, PlanRequest& split);
  void do_without_gpu(const std::string& problem, const std::string& fix);
  void open_gpu();
  void set_budget(uint64_t free);
  void load_split(const Model& model, const CapacityRequest& request, const Machine& machine, cpu::Team& team,
                  Reporter& reporter);

  DeviceRequest request_;
  std::string why_no_gpu_;
  std::unique_ptr<gpu::Context> context_;  // until the backend takes it
  gpu::PrefillPath prefill_;               // likewise
  gpu::DeviceFacts facts_;
  uint64_t budget_ = 0;
  std::string budget_reason_;
  uint64_t budget_limit_ = UINT64_MAX;  // a drafter's
  const Model* drafter_ = nullptr;
  uint64_t drafter_budget_ = 0;
  CapacityChoice capacity_;
  std::optional<Plan> plan_;
  std::unique_ptr<GuardedBackend> guarded_;
  std::unique_ptr<cpu::Device> cpu_;
};

}  // namespace hotrow
