#include "scheduler/engine/devices.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/formats/container.h"
#include "scheduler/check/machine_rates.h"
#include "scheduler/plan/draft_planner.h"
#include "scheduler/plan/host_memory.h"
#include "scheduler/plan/prefill_planner.h"
#include "scheduler/plan/pricing.h"

namespace hotrow {
namespace {

// Always left free: for the desktop, for kernels that load at their first launch, and for the rounding of allocations.
constexpr uint64_t least_margin = 6 * MiB, usual_margin = 512 * MiB;

// Larger batches unpack the weights less often, but activations should stay small beside the model. Beside a small one,
// the program itself has used up most of that allowance.
size_t cpu_batch_for(const Model& model, size_t context) {
  const uint64_t allowance = std::max(model.resident_bytes() / 16, 5 * MiB) - 5 * MiB;
  return std::min(context, std::clamp<size_t>(allowance / cpu::Device::activation_bytes(model.config, 1), 66, 512));
}

}  // namespace

Devices::Devices(const DeviceRequest& request, bool exact) : request_(request) {
  const bool cpu = request.kind == DeviceRequest::Kind::cpu, no_budget = request.vram_budget == uint64_t{0};
  const bool cpu_only = cpu || no_budget || request.gpu_layers == 0;
  if (cpu_only && request.demands_gpu()) {
    throw UsageError("--device, --vram-budget, -ngl and --gemm contradict each other about the GPU",
                     "leave one of them out");
  }
  if (cpu_only) {
    why_no_gpu_ = cpu ? "--device cpu" : no_budget ? "--vram-budget 0" : "-ngl 0";
  } else if (exact) {
    do_without_gpu("there are no GPU kernels for --exact", "leave out --exact to use the GPU");
  } else {
    open_gpu();
  }
}

Devices::Devices(const Devices& model, uint64_t budget)
    : request_{.probe = model.request_.probe,
               .gemm = {.algorithm_cache = model.request_.gemm.algorithm_cache},
               .self_check = model.request_.self_check,
               .device_prices = false},
      budget_limit_(budget) {
  if (model.split() == nullptr) {
    why_no_gpu_ = "as for the model";
  } else if (budget == 0) {
    why_no_gpu_ = "the planner leaves all the VRAM to the model";
  } else {
    open_gpu();
  }
}

void Devices::do_without_gpu(const std::string& problem, const std::string& fix) {
  if (request_.demands_gpu()) throw Error("the GPU cannot be used: " + problem, fix);
  why_no_gpu_ = fmt::format("{}; fix: {}", problem, fix);
  prefill_ = {};
  context_.reset();
  plan_.reset();
  budget_ = 0;
}

void Devices::open_gpu() {
  gpu::ProbeResult result = gpu::probe(request_.probe);
  if (result.diagnosis) {
    const gpu::Diagnosis& diagnosis = *result.diagnosis;
    const std::string details =
        request_.demands_gpu() ? fmt::format("\n  evidence: {}", fmt::join(diagnosis.evidence, "; ")) : "";
    return do_without_gpu(fmt::format("{} ({}, at the step \"{}\"){}", diagnosis.problem, diagnosis.cause,
                                      gpu::step_name(diagnosis.step), details),
                          diagnosis.fix);
  }
  context_ = std::move(result.context);
  facts_ = context_->facts();
  gpu::require_card_for(request_.gemm.kind, facts_);
  set_budget(result.free_bytes);
}

void Devices::set_budget(uint64_t free) {
  const uint64_t margin = std::min(free, std::clamp(free / 8, least_margin, usual_margin));
  budget_ = std::min(free - margin, request_.vram_budget.value_or(UINT64_MAX));
  budget_reason_ = budget_ == request_.vram_budget ? "set by --vram-budget"
                                                   : fmt::format("{} free, less a margin", format_bytes(free));
  if (budget_limit_ == UINT64_MAX) return;
  budget_ = std::min(budget_limit_, free - std::min(free, least_margin));  // the model has left the usual margin
  budget_reason_ = "the drafter's share";
}

// A drafter's cache grows with the context, which in turn depends on what the drafter leaves.
void Devices::choose_split_capacity(const Model& model, const CapacityRequest& request, uint64_t memory,
                                    PlanRequest& split) {
  const uint64_t whole = split.budget;
  for (size_t round = 0; round < 2; ++round) {
    capacity_ = choose_capacity(model, request, memory, &split);
    split.capacity = capacity_.capacity;
    if (drafter_ == nullptr || gpu::missing_kernel(*drafter_)) return;
    split.budget = whole;
    drafter_budget_ = plan_drafter_budget(model, *drafter_, split);
    split.budget -= drafter_budget_;
  }
}

void Devices::load_split(const Model& model, const CapacityRequest& request, const Machine& machine, cpu::Team& team,
                         Reporter& reporter) {
  if (const std::optional<std::string> missing = gpu::missing_kernel(model))
    return do_without_gpu(*missing, "use --device cpu");
  try {
    prefill_ = gpu::choose_prefill_path(*context_, model, request_.gemm, reporter);
    if (const auto wrong =
            request_.self_check ? check_kernels_for(model, *context_, team, request_.gemm) : std::nullopt) {
      return do_without_gpu(*wrong, std::string(self_check_fix));
    }
    set_budget(context_->free_bytes());  // cuBLASLt has taken its share
  } catch (const gpu::DriverError& error) {
    return do_without_gpu(error.what(), error.fix());
  }
  PlanRequest split{.budget = budget_, .split_neurons = request_.split_neurons, .gpu_layers = request_.gpu_layers};
  choose_split_capacity(model, request, machine.limits.memory(), split);
  try {
    plan_ = plan_with_prefill(model, split, prefill_, [&] {
      return kept_rates(machine.topology.name, *context_, team, budget_, request_.measure_again);
    });
  } catch (const gpu::DriverError& error) {
    return do_without_gpu(error.what(), error.fix());
  }
  if (!plan_) {
    return do_without_gpu(fmt::format("a VRAM budget of {} ({}) is too small: this model needs at least {}",
                                      format_bytes(budget_), budget_reason_, format_bytes(least_budget(model))),
                          "raise --vram-budget, close other GPU programs, or use --device cpu");
  }
  if (request_.device_prices) choose_device_prices(model, request_.many_clients, *plan_);
  const uint64_t cpu_only_bytes =
      model.resident_bytes() + host_memory(model, split.capacity, plan_->placement.max_batch).total();
  if (!request_.demands_gpu() && plan_->cpu_bytes_per_token > 0 && plan_->seconds > plan_->cpu_only_seconds &&
      cpu_only_bytes <= machine.limits.memory()) {
    return do_without_gpu(
        fmt::format("with {} of VRAM, handing over would cost more than it saves", format_bytes(budget_)),
        "--device cuda uses it all the same");
  }
  if (model.container) model.container->verify(team.threads(), false);  // any expert may go to the card
  try {
    guarded_ = std::make_unique<GuardedBackend>(
        std::move(context_), team, model, plan_->placement, std::move(prefill_),
        GuardedBackend::Recovery{!request_.demands_gpu(), cpu_only_bytes, machine.limits.memory()}, reporter);
  } catch (const gpu::DriverError& error) {
    do_without_gpu(fmt::format("loading the model failed: {}", error.what()), error.fix());
  }
}

Backend& Devices::load(const Model& model, const CapacityRequest& request, const Machine& machine, cpu::Team& team,
                       Reporter& reporter) {
  const Capacity& capacity = capacity_.capacity;
  if (context_) load_split(model, request, machine, team, reporter);
  if (!guarded_) {
    capacity_ = choose_capacity(model, request, machine.limits.memory(), nullptr);
    cpu_ = std::make_unique<cpu::Device>(team, model, capacity, cpu_batch_for(model, capacity.context));
  }
  const uint64_t needed = host_memory(model, capacity, backend().max_batch(), plan_ ? &*plan_ : nullptr).total();
  if (needed > machine.limits.memory()) {
    throw Error(fmt::format("the KV cache and the activations need {} of host memory, and this process may use {}",
                            format_bytes(needed), format_bytes(machine.limits.memory())),
                "lower -c, or halve the cache with -ctk q8_0 -ctv q8_0");
  }
  return backend();
}

uint64_t Devices::host_bytes(const Model& model) const {
  return host_weight_bytes(model, plan()) +
         host_memory(model, capacity_.capacity, backend().max_batch(), plan()).total();
}

std::vector<ReportLine> Devices::report(const Model& model, const Machine& machine) const {
  std::vector<ReportLine> lines = describe_model(model);
  lines.push_back(describe_cpu(machine));
  const Plan* plan = this->plan();
  if (plan != nullptr) {
    lines.push_back({"gpu", fmt::format("{}: {} of a budget of {} ({})", describe_gpu(facts_),
                                        format_bytes(plan->gpu_bytes), format_bytes(budget_), budget_reason_)});
    lines.push_back(describe_prefill(model, split()->gpu(), facts_));
    if (plan->placement.prices.rule != DevicePrices::one_price)
      lines.push_back(describe_prices(plan->placement.prices));
    if (split()->streams_weights()) lines.push_back(describe_streaming(model, *plan, split()->gpu().prefill_path()));
  } else {
    lines.push_back({"gpu", "not used: " + (guarded_ ? "it failed in mid-run" : why_no_gpu_)});
  }
  lines.push_back(describe_context(backend().cache().layout(), capacity_.reason));
  for (const auto& part : {describe_operations(model, backend(), plan, split()),
                           describe_memory(model, backend(), plan, machine.limits)}) {
    lines.insert(lines.end(), part.begin(), part.end());
  }
  return lines;
}

}  // namespace hotrow
