#pragma once

#include "gpu/driver/context.h"
#include "scheduler/machine.h"
#include "scheduler/split/planner.h"
#include "scheduler/split/split_backend.h"

// The lines of the load report. A null plan means that the CPU runs everything.
namespace hotrow {

struct ReportLine {
  std::string topic;
  std::string text;
};

// With no final newline.
std::string format_report(const std::vector<ReportLine>& lines);

// What the host must allocate, beside the mapped weights.
struct HostMemory {
  uint64_t cache = 0;
  uint64_t activations = 0;

  uint64_t total() const { return cache + activations; }
};
HostMemory host_memory(const Model& model, Capacity capacity, size_t batch, const Plan* plan = nullptr);

std::vector<ReportLine> describe_model(const Model& model);
ReportLine describe_cpu(const Machine& machine);
std::string describe_gpu(const gpu::DeviceFacts& facts);
ReportLine describe_prefill(const Model& model, const gpu::Device& device, const gpu::DeviceFacts& facts);
ReportLine describe_context(const CacheLayout& layout, const std::string& reason);
std::vector<ReportLine> describe_operations(const Model& model, const Backend& backend, const Plan* plan,
                                            const SplitBackend* split);
std::vector<ReportLine> describe_memory(const Model& model, const Backend& backend, const Plan* plan, uint64_t limit);

}  // namespace hotrow
