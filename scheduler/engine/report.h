#pragma once

#include "gpu/driver/context.h"
#include "scheduler/engine/machine.h"
#include "scheduler/plan/planner.h"
#include "scheduler/split/split_backend.h"

// The lines of the load report. A null plan means that the CPU runs everything.
namespace hotrow {

struct ReportLine {
  std::string topic;
  std::string text;
};

// With no final newline.
std::string format_report(const std::vector<ReportLine>& lines);

std::vector<ReportLine> describe_model(const Model& model);
ReportLine describe_cpu(const Machine& machine);
std::string describe_gpu(const gpu::DeviceFacts& facts);
ReportLine describe_prefill(const Model& model, const gpu::Device& device, const gpu::DeviceFacts& facts);
ReportLine describe_streaming(const Model& model, const Plan& plan, const gpu::PrefillPath& path);
ReportLine describe_prices(const DevicePrices& prices);
ReportLine describe_context(const CacheLayout& layout, const std::string& reason);
std::vector<ReportLine> describe_operations(const Model& model, const Backend& backend, const Plan* plan,
                                            const SplitBackend* split);
std::vector<ReportLine> describe_memory(const Model& model, const Backend& backend, const Plan* plan,
                                        const cpu::Limits& limits);

}  // namespace hotrow
