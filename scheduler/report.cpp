#include "scheduler/report.h"

#include <fmt/core.h>

#include <algorithm>

namespace hotrow {
namespace {

size_t gpu_attention_layers(const Placement& placement) {
  return static_cast<size_t>(std::count_if(placement.layers.begin(), placement.layers.end(),
                                           [](const LayerPlacement& layer) { return layer.attention_on_gpu; }));
}

std::string describe_split(const ModelConfig& config, const Plan& plan, const SplitBackend& split) {
  const Placement& placement = plan.placement;
  std::string text = fmt::format(
      "the gpu leads {} of {} layers ({}), attends in {}, and is predicted to read {:.0f}% of a token's bytes; head on "
      "the {}",
      config.layers - placement.first_gpu_layer, config.layers,
      split.replays_graph() ? "as one CUDA graph" : "sharing them with the cpu", gpu_attention_layers(placement),
      100 * plan.gpu_bytes_per_token / (plan.gpu_bytes_per_token + plan.cpu_bytes_per_token),
      placement.head_on_gpu ? "gpu" : "cpu");
  if (split.moves_experts()) {
    size_t slots = 0;
    for (const LayerPlacement& layer : placement.layers) slots += layer.slots.size();
    text += fmt::format("; room for {} of {} experts, which move with demand", slots, config.layers * config.experts);
  }
  return text;
}

}  // namespace

HostMemory host_memory(const Model& model, size_t context, size_t batch, const Placement* placement) {
  const ModelConfig& config = model.config;
  const size_t layers = config.layers - (placement != nullptr ? gpu_attention_layers(*placement) : 0);
  const uint64_t pinned =
      placement != nullptr ? gpu::mailbox_bytes(config, batch, true) + gpu::Uploader::staging_bytes : 0;
  return {layers * cpu::CachedAttention::layer_cache_bytes(model, context),
          cpu::Device::activation_bytes(config, batch) + pinned};
}

std::vector<ReportLine> describe_model(const Model& model) {
  const ModelConfig& config = model.config;
  const auto parameters = static_cast<double>(config.parameters());
  const std::string size =
      parameters < 1e9 ? fmt::format("{:.3g}M", parameters / 1e6) : fmt::format("{:.3g}B", parameters / 1e9);
  const std::string experts =
      config.has_router() ? fmt::format(", {} of {} experts", config.experts_used, config.experts) : "";
  std::string quality = "exact: the source weights, nothing skipped";
  if (model.packing) {
    quality = fmt::format(
        "KL {:.4f} from the source, measured when packed; {:.2f} bits read and {:.2f} stored for each weight",
        model.packing->kl, model.packing->bits_read_per_weight, model.bits_stored_per_weight());
  }
  return {{"model", fmt::format("{} ({}, {} parameters, {} layers{})", model.name, config.architecture->name, size,
                                config.layers, experts)},
          {"quality", quality}};
}

ReportLine describe_cpu(const Machine& machine) {
  return {"cpu", fmt::format("{}: {} ({}), {} threads ({})", machine.topology.name, machine.kernels->description,
                             machine.kernels_reason, machine.threads, machine.threads_reason)};
}

std::string describe_gpu(const gpu::DeviceFacts& facts) {
  return fmt::format("{} (sm_{}, {}, driver for CUDA {}.{})", facts.name, facts.sm, format_bytes(facts.total_bytes),
                     facts.driver_version / 1000, facts.driver_version % 1000 / 10);
}

std::vector<ReportLine> describe_operations(const Model& model, const Plan* plan, const SplitBackend* split) {
  if (!model.packing) return {{"kernels", "cpu: dense f32 products and head, attention over an f32 cache"}};
  const auto kernels = [&](const char* device, const char* integers, bool attention, bool router, bool head) {
    return ReportLine{"kernels", fmt::format("{}: sparse {} gather to decode, {} GEMM to prefill{}{}{}", device,
                                             integers, integers, attention ? ", attention over an f16 cache" : "",
                                             router && model.config.has_router() ? ", f32 router" : "",
                                             head ? fmt::format(", two-pass {} head", integers) : "")};
  };
  if (plan == nullptr) return {kernels("cpu", "int8", true, true, true)};
  const Placement& placement = plan->placement;
  const size_t gpu_attention = gpu_attention_layers(placement);
  const bool cpu_layers = placement.first_gpu_layer > 0;
  const bool cpu_idle = !cpu_layers && split->replays_graph() && placement.head_on_gpu;
  return {{"split", describe_split(model.config, *plan, *split)},
          kernels("gpu", "int8 dp4a", gpu_attention > 0, true, placement.head_on_gpu),
          cpu_idle ? ReportLine{"kernels", "cpu: the embedding only"}
                   : kernels("cpu", "int8", gpu_attention < model.config.layers, cpu_layers, !placement.head_on_gpu)};
}

std::vector<ReportLine> describe_memory(const Model& model, const Backend& backend, const Plan* plan, uint64_t limit) {
  const HostMemory memory =
      host_memory(model, backend.context(), backend.max_batch(), plan != nullptr ? &plan->placement : nullptr);
  const uint64_t weights =
      model.file_bytes() - std::min(model.file_bytes(), plan != nullptr ? plan->gpu_weight_bytes : 0);
  std::vector<ReportLine> lines = {
      {"memory",
       fmt::format("host: {} of mapped weights, {} of KV cache for {} tokens, {} of activations", format_bytes(weights),
                   format_bytes(memory.cache), backend.context(), format_bytes(memory.activations))}};
  if (weights + memory.total() > limit) {
    lines.push_back(
        {"notice", fmt::format("that is over the {} that this process may use, so weights will be read from disk "
                               "again and again; a lower --bits or -c would help",
                               format_bytes(limit))});
  }
  return lines;
}

}  // namespace hotrow
